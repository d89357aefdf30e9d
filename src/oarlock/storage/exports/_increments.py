"""Lets a new version of a model take over the files of an earlier one, and add only changed rows.

The files are hard links, or an object store's own copies. So each version's folder is complete, and
can be copied, moved or deleted independently of the others.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oarlock._base import notices, remote
from oarlock._base.types import HostArray
from oarlock.storage.exports._files import (
    CHANGED,
    CLOCK,
    DESCRIPTION,
    IDS,
    KEYS,
    REMOVED,
    array_name,
    earlier_file,
)
from oarlock.storage.exports._reading import Export
from oarlock.storage.exports._rows import ROW_PARTS, Rows

#: An export is written whole if its tables are smaller than this.
_SMALL_BYTES = 2**20
#: It is also written whole if it would take over more files than this.
_MOST_EARLIER_FILES = 19
#: It is also written whole if its folder would be over this many times the size of a whole one.
_MOST_GROWTH = 1.5


class Increment(NamedTuple):
    """What an export has besides its dense part."""

    #: The tables' arrays for its own weights file, by name.
    arrays: dict[str, HostArray]
    #: The checksums of each file that it has taken over, the oldest first.
    earlier: list[str]


def is_version(location: remote.Location) -> bool:
    """Whether a folder is named as one of a model's numbered versions."""
    return re.fullmatch("[0-9]+", Path(location).name) is not None


def increment(
    location: remote.Location,
    base: remote.Location | None,
    tables: Mapping[str, Rows],
    dense_bytes: int,
) -> Increment:
    """Decides what to write of the tables, and puts any files that it takes over into `location`.

    Args:
        location: The new export's folder.
        base: The export to build on. None is the version before, if `location` is a numbered one.
        tables: By name, in memory.
        dense_bytes: The size of the other arrays, which every version has whole.
    """
    whole = Increment({}, [])
    for name, rows in tables.items():
        whole.arrays.update(_whole(name, rows))
    if _size(whole.arrays) < _SMALL_BYTES:
        return whole
    base = _version_before(location) if base is None else base
    if base is None or _store_of(base) != _store_of(location):
        return whole
    try:
        with remote.fetched(base) as folder:
            export = Export(folder, base)
            files = export.weights_files()
            if None in files.values() or len(files) > _MOST_EARLIER_FILES:
                return whole
            export.check_whole()
            arrays: dict[str, HostArray] = {}
            for name, rows in tables.items():
                changes = (
                    _changes(name, rows, export.table(name)) if export.has_table(name) else None
                )
                arrays |= _whole(name, rows) if changes is None else changes
            size = sum((folder / file).stat().st_size for file in files) + _size(arrays)
        if size + dense_bytes > _MOST_GROWTH * (_size(whole.arrays) + dense_bytes):
            return whole
        for number, file in enumerate(files):
            remote.share(remote.join(base, file), remote.join(location, earlier_file(number)))
    except (OSError, ValueError) as error:
        notices.warn(f"{location} is written whole, as it cannot build on {base}: {error}")
        for name in remote.names(location) & set(map(earlier_file, range(_MOST_EARLIER_FILES))):
            remote.remove_file(remote.join(location, name))
        return whole
    return Increment(arrays, list(filter(None, files.values())))


def _version_before(location: remote.Location) -> remote.Location | None:
    if not is_version(location):
        return None
    parent: remote.Location = Path(location).parent
    if remote.is_remote(location):
        parent = os.fspath(location).rstrip("/").rpartition("/")[0]
    own = int(Path(location).name)
    lower = [name for name in remote.names(parent) if is_version(name) and int(name) < own]
    folders = (remote.join(parent, name) for name in sorted(lower, key=int, reverse=True))
    return next((x for x in folders if remote.exists(remote.join(x, DESCRIPTION))), None)


def _store_of(location: remote.Location) -> str | None:
    return os.fspath(location).partition(":")[0] if remote.is_remote(location) else None


def _whole(table: str, rows: Rows) -> dict[str, HostArray]:
    parts = {ROW_PARTS[field]: array[:] for field, array in rows.by_row().items()}
    return _named(table, parts | {KEYS: rows.keys, CLOCK: rows.clock})


def _changes(table: str, new: Rows, old: Rows) -> dict[str, HostArray] | None:
    """The arrays that turn the old table into the new one, or None if they are too unlike."""

    def form(rows: Rows) -> object:
        return rows.keys is None, {k: (x.dtype, x.shape[1:]) for k, x in rows.by_row().items()}

    count, old_count = len(new.values), len(old.values)
    if form(new) != form(old) or (new.keys is None and count < old_count):
        return None
    removed = None
    if new.keys is None or old.keys is None:
        old_ids = np.arange(count).clip(max=old_count - 1)
        differs = np.arange(count) >= old_count
    else:
        # The shared row always counts as changed, as does a key that has read it so far.
        old_ids = np.append(old.ids_of(new.keys), np.int64(old_count - 1))
        differs = old_ids == old_count - 1
        removed = old.keys[new.ids_of(old.keys) == count - 1]
    for rows in new.blocks():
        for array, old_array in zip(new.by_row().values(), old.by_row().values(), strict=True):
            differs[rows] |= (_bits(array[rows]) != _bits(old_array[old_ids[rows]])).any(1)
    ids = np.flatnonzero(differs)
    parts = {CHANGED + ROW_PARTS[field]: array[ids] for field, array in new.by_row().items()}
    parts[CHANGED + IDS] = ids.astype(np.uint64) if new.keys is None else new.keys[ids[:-1]]
    return _named(table, parts | {REMOVED: removed, CLOCK: new.clock})


def _named(table: str, parts: Mapping[str, HostArray | None]) -> dict[str, HostArray]:
    return {
        array_name(table, k): np.ascontiguousarray(x) for k, x in parts.items() if x is not None
    }


def _bits(rows: HostArray) -> HostArray:
    return rows.view(f"u{rows.itemsize}").reshape(len(rows), -1)


def _size(arrays: Mapping[str, HostArray]) -> int:
    return sum(array.nbytes for array in arrays.values())
