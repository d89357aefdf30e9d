"""Columns of numbers: cut into ranges that have ids, or passed on as a model's dense input."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from oarlock._base.bags import places
from oarlock._base.checks import check_integer
from oarlock.columns import arrow
from oarlock.columns.base import ValueColumn


class Bucketized(ValueColumn):
    """Gives each number the id of the range that it falls in.

    The id is the count of boundaries that are at most the number, compared in float32. A NaN gets
    the last id.

    Args:
        key: The name of the table's column to read. It holds integers or floats.
        boundaries: One or more numbers, in rising order.
        width: If given, each cell is a vector of this length, and each of its components has a
            separate set of ids.

    Attributes:
        buckets: The number of ids, which is `len(boundaries) + 1` for each component.

    Raises:
        ValueError: If the boundaries are empty or do not rise, or `width` is below 1.

    Example:
        >>> import oarlock as ol
        >>> age = ol.columns.Bucketized("age", [18, 65])
        >>> age.encode({"age": [7, 18, 80]}).values.tolist()
        [0, 1, 2]
    """

    def __init__(self, key: str, boundaries: Iterable[float], *, width: int | None = None) -> None:
        given = np.array(list(boundaries), np.float64)
        # The -inf in front makes the test fail for a lone NaN too.
        if given.ndim != 1 or not len(given) or not (np.diff(given, prepend=-np.inf) > 0).all():
            raise ValueError(f"The boundaries of {key!r} must be one or more rising numbers.")
        self._boundaries = arrow.as_floats(key, pa.array(given))
        self._width = None if width is None else check_integer(f"{key!r}: width", width, 1)
        num_components = 1 if self._width is None else self._width
        super().__init__(key, (len(given) + 1) * num_components)

    def _ids(self, values: pa.Array, lengths: NDArray[np.int64]) -> NDArray[np.intp]:
        ids = np.searchsorted(self._boundaries, arrow.as_floats(self.key, values), side="right")
        if self._width is not None:
            _check_width(self.key, lengths, self._width)
            components = places(lengths)
            ids += components * (len(self._boundaries) + 1)
        return ids


class Numeric:
    """Reads numbers for a model's dense input. It gives no ids.

    Args:
        key: The name of the table's column to read. It holds integers or floats.
        width: How many numbers each cell holds.
        default: The number for each component of a missing cell. With None such a cell is an error.
        normalizer: A function that is applied to the whole float32 array of shape [rows, width],
            after the defaults have been filled in.

    Attributes:
        key: As given.

    Raises:
        TypeError: If `key` is not a string, or `width` is not an integer.
        ValueError: If `width` is below 1.

    Example:
        >>> import oarlock as ol
        >>> price = ol.columns.Numeric("price", default=0, normalizer=lambda x: x / 10)
        >>> price.encode({"price": [5, None, 20]}).tolist()
        [[0.5], [0.0], [2.0]]
    """

    def __init__(
        self,
        key: str,
        *,
        width: int = 1,
        default: float | None = None,
        normalizer: Callable[[NDArray[np.float32]], ArrayLike] | None = None,
    ) -> None:
        arrow.check_key(key)
        self.key = key
        self._width = check_integer(f"{key!r}: width", width, 1)
        self._default = default
        self._normalizer = normalizer

    def encode(self, table: arrow.TableLike) -> NDArray[np.float32]:
        """Reads the numbers in the column `key`.

        Args:
            table: An Arrow, pandas or Polars table, or a dict of columns.

        Returns:
            A float32 array of shape [rows, width].

        Raises:
            ValueError: If the table has no such column or it holds no numbers, if a cell has the
                wrong length, or if a cell is missing and there is no default.
        """
        values, lengths = arrow.flatten_without_nulls(table, self.key)
        _check_width(self.key, lengths, self._width)
        is_present = lengths > 0
        numbers = np.empty((len(lengths), self._width), np.float32)
        if not is_present.all():
            if self._default is None:
                raise ValueError(
                    f"Column {self.key!r} is missing in row {lengths.argmin()}. Give it a default."
                )
            numbers[~is_present] = self._default
        numbers[is_present] = arrow.as_floats(self.key, values).reshape(-1, self._width)
        if self._normalizer is None:
            return numbers
        return np.asarray(self._normalizer(numbers), np.float32)


def _check_width(key: str, lengths: NDArray[np.int64], width: int) -> None:
    """Raises a ValueError unless each row has `width` numbers or none."""
    wrong_rows = np.flatnonzero((lengths != 0) & (lengths != width))
    if len(wrong_rows):
        row = wrong_rows[0]
        raise ValueError(
            f"Column {key!r} has {lengths[row]} numbers in row {row}, and a width of {width}."
        )
