"""What all columns of ids have in common, for code that builds columns from a description."""

import abc
from pathlib import Path

from oarlock._base.bags import Bags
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
