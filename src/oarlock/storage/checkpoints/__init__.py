"""Saves a trainer's state in the background, and restores it onto any devices.

A checkpoint is a folder of *pieces*, each a strided part of one named array, and a manifest that
lists them with their checksums. A piece of which few rows have changed is the files that it had in
an earlier checkpoint, as hard links, and a *patch* with those rows. docs/guides/checkpoints.md
describes the format.
"""

from oarlock.storage.checkpoints._changes import Changes
from oarlock.storage.checkpoints._format import Checkpoint, DamagedError
from oarlock.storage.checkpoints._object_store import series_in
from oarlock.storage.checkpoints._series import Series
from oarlock.storage.checkpoints._shards import from_host, pieces_of, restore
from oarlock.storage.checkpoints._writer import Writer, bytes_to_save

__all__ = [
    "Changes",
    "Checkpoint",
    "DamagedError",
    "Series",
    "Writer",
    "bytes_to_save",
    "from_host",
    "pieces_of",
    "restore",
    "series_in",
]
