"""The base classes of the columns that give ids, and the reader of vocabulary files.

Other packages use this module to build columns from a config. Users need only `oarlock.columns`.
"""

import abc
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.bags import Bags, filtered
from oarlock._base.checks import check_integer
from oarlock.columns import arrow

MAX_BUCKETS = 2**63 - 1


class Column(abc.ABC):
    """Turns a column of a table into a bag of ids for each row.

    Attributes:
        key: The name of the table's column that it reads.
        buckets: Its ids are below this number, so its embedding table needs this many rows.
    """

    key: str
    buckets: int

    def __init__(self, key: str, buckets: int) -> None:
        arrow.check_key(key)
        self.key = key
        self.buckets = check_integer(f"{key!r}: buckets", buckets, 1, MAX_BUCKETS)

    @abc.abstractmethod
    def encode(self, table: arrow.TableLike) -> Bags:
        """Returns a bag of int64 ids for each row of `table`."""


class ValueColumn(Column):
    """A column that maps each value to an id on its own. A subclass defines `_ids`."""

    #: Whether a negative id means that the value leaves its bag.
    _drops_negative_ids: ClassVar[bool] = False

    def encode(self, table: arrow.TableLike) -> Bags:
        """Turns the values in the column `key` into ids.

        Args:
            table: An Arrow, pandas or Polars table, or a dict of columns. A cell holds one value
                or a list of them, and a null is a missing value.

        Returns:
            A bag of int64 ids for each row. Its `lengths` have the shape [rows].

        Raises:
            ValueError: If the table has no such column, or its values do not suit this one.
        """
        values, lengths = arrow.flatten_column(table, self.key)
        return self._encode_values(values, lengths, weights=None)

    def _encode_values(
        self, values: pa.Array, lengths: NDArray[np.int64], weights: NDArray[np.float32] | None
    ) -> Bags:
        """Encodes a flattened column. A value that is null or gets no id takes its weight along."""
        is_valid = pc.is_valid(values).to_numpy(zero_copy_only=False)
        # Only the lengths and the weights are wanted here, so the mask stands in for the values.
        valid = filtered(Bags(is_valid, lengths, weights), is_valid)
        ids = self._ids(values.drop_null(), valid.lengths).astype(np.int64)
        bags = Bags(ids, valid.lengths, valid.weights)
        return filtered(bags, ids >= 0) if self._drops_negative_ids else bags

    @abc.abstractmethod
    def _ids(self, values: pa.Array, lengths: NDArray[np.int64]) -> NDArray[np.integer]:
        """Returns an id for each value. None is null, and `lengths` divides them into rows."""


def read_lines(path: Path) -> list[str]:
    """Reads a vocabulary file, which is UTF-8 text with one value on each line.

    Raises:
        ValueError: If the file is not UTF-8, or has an empty line before its end.
    """
    try:
        lines = path.read_text("utf-8-sig").rstrip("\n").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text.") from None
    if "" in lines:
        raise ValueError(
            f"Line {lines.index('') + 1} of {path} is empty, and a line's number is its id. "
            "Remove it."
        )
    return lines
