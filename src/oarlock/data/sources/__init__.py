"""Tables in files and in memory, read a chunk at a time."""

from oarlock.data.sources._open import check_destination, opened
from oarlock.data.sources._output import writing
from oarlock.data.sources._source import ColumnError, Expected, Source

__all__ = ["ColumnError", "Expected", "Source", "check_destination", "opened", "writing"]
