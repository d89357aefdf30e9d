"""An export's folder: a description, the weights, and the dense part as StableHLO."""

from oarlock.storage.exports._format import DESCRIPTION, Export, Rows, check_unused, lowered, write

__all__ = ["DESCRIPTION", "Export", "Rows", "check_unused", "lowered", "write"]
