"""An export's folder: a description, the weights, and the dense part as StableHLO.

docs/guides/exports.md describes the format.
"""

from oarlock.storage.exports._files import DESCRIPTION
from oarlock.storage.exports._increments import is_version
from oarlock.storage.exports._reading import Export
from oarlock.storage.exports._rows import Rows, decayed
from oarlock.storage.exports._writing import check_unused, lowered, write

__all__ = [
    "DESCRIPTION",
    "Export",
    "Rows",
    "check_unused",
    "decayed",
    "is_version",
    "lowered",
    "write",
]
