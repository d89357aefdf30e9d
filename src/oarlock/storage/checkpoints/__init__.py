"""Saves a trainer's state in the background, and restores it onto any devices.

A checkpoint is a folder of *pieces*, each a strided part of one named array, and a manifest that
lists them with their checksums. docs/checkpoints.md describes the format.
"""

from oarlock.storage.checkpoints._format import Checkpoint, DamagedError
from oarlock.storage.checkpoints._object_store import series_in
from oarlock.storage.checkpoints._series import Series
from oarlock.storage.checkpoints._shards import from_host, restore
from oarlock.storage.checkpoints._writer import Writer

__all__ = ["Checkpoint", "DamagedError", "Series", "Writer", "from_host", "restore", "series_in"]
