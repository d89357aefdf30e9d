"""A weights file in memory, no byte of which is used before it has matched its checksum."""

import base64
import functools
import math
import os
import threading
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import HostArray

#: Each block has a checksum of its own, so that reading a row costs one block and not the table.
BLOCK_BYTES = 2**18
#: A file up to this size is copied and checked whole. A larger one is mapped.
_MOST_COPIED = 2**24


def checksums_of(path: Path) -> str:
    """The CRC-32 of each block as four little-endian bytes, in Base64."""
    with path.open("rb") as file:
        blocks = iter(functools.partial(file.read, BLOCK_BYTES), b"")
        return base64.b64encode(np.fromiter(map(zlib.crc32, blocks), "<u4").tobytes()).decode()


class _Stamp(NamedTuple):
    """What the system says of a file, by which a change to it shows."""

    size: int
    #: When its contents were last written.
    modified_ns: int
    #: When anything about it last changed, which includes its name.
    changed_ns: int


class MappedFile:
    """The bytes of a file as they were when it was written, or else an error.

    A mapping shows what is later written into its file. So every read looks at the file's stamp,
    and after a change each block has to match its checksum again.

    Args:
        path: The file.
        checksums: As `checksums_of` gives them. Older exports have none.
        damaged: Makes the error for a cause.

    Attributes:
        data: The bytes, unchecked. Make views of them, and read those with `copy` and `rows`.
    """

    def __init__(
        self, path: Path, checksums: str | None, damaged: Callable[[str], Exception]
    ) -> None:
        self._name = path.name
        self._damaged = damaged
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._lock = threading.Lock()
        self._stamp = self._current_stamp()
        self._has_changed = False
        self._is_mapped = self._stamp.size > _MOST_COPIED
        with open(self._descriptor, "rb", closefd=False) as file:
            whole = np.memmap(file, mode="r") if self._is_mapped else np.fromfile(file, np.uint8)
        self.data: NDArray[np.uint8] = np.asarray(whole)

        blocks = math.ceil(len(self.data) / BLOCK_BYTES)
        self._has_checksums = checksums is not None
        self._checksums = np.frombuffer(base64.b64decode(checksums or ""), "<u4")
        self._needs_check = np.full(blocks, self._has_checksums)
        if self._has_checksums and len(self._checksums) != blocks:
            raise damaged(f"{self._name} has another size than it had")
        if not self._is_mapped:
            self._check(np.arange(blocks))

    def check_whole(self) -> None:
        """Check every block now, and not when it is first read."""
        self._read(np.arange(len(self._needs_check)), lambda: self.data)

    def copy(self, part: HostArray) -> HostArray:
        """A checked copy of a contiguous view of `data`."""
        if not part.size:
            return part.copy()
        start = self._offset(part)
        blocks = np.arange(start // BLOCK_BYTES, math.ceil((start + part.nbytes) / BLOCK_BYTES))
        return self._read(blocks, part.copy)

    def rows(self, table: HostArray, ids: HostArray) -> HostArray:
        """A checked `table[ids]`, where `table` is a contiguous view of `data`."""
        if not self._is_mapped:
            return table[ids]
        row_bytes = table.strides[0]
        starts = self._offset(table) + row_bytes * ids.astype(np.int64).reshape(-1, 1)
        # These offsets within a row reach every block that the row lies in.
        within_row = np.append(np.arange(0, row_bytes, BLOCK_BYTES), row_bytes - 1)
        return self._read((starts + within_row).ravel() // BLOCK_BYTES, lambda: table[ids])

    def _read(self, blocks: HostArray, read: Callable[[], HostArray]) -> HostArray:
        """Check these blocks and call `read`, again if the file has changed in between."""
        if not self._is_mapped:
            return read()
        while True:
            with self._lock:
                stamp = self._current_stamp()
                if stamp != self._stamp:
                    self._note_change(stamp)
                self._check(blocks)
            result = read()
            if self._current_stamp() == stamp:
                return result

    def _note_change(self, stamp: _Stamp) -> None:
        """Renaming or deleting the file changes its stamp too, so a change alone is no error."""
        was_written = stamp.modified_ns != self._stamp.modified_ns
        if stamp.size != self._stamp.size or (was_written and not self._has_checksums):
            raise self._overwritten()
        self._needs_check[:] = self._has_checksums
        self._stamp = stamp
        self._has_changed = True

    def _check(self, blocks: HostArray) -> None:
        unchecked = blocks[self._needs_check[blocks]]
        if not len(unchecked):
            return
        for block in np.unique(unchecked).tolist():
            contents = self.data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
            if zlib.crc32(contents.data) != self._checksums[block]:
                if self._has_changed:
                    raise self._overwritten()
                raise self._damaged(f"{self._name} does not match its checksum")
            self._needs_check[block] = False

    def _overwritten(self) -> Exception:
        return OSError(
            f"{self._name} was overwritten while its model was loaded. Load the model again. To "
            "replace a model that is in use, put the new one in a folder of its own."
        )

    def _offset(self, part: HostArray) -> int:
        return int(part.ctypes.data - self.data.ctypes.data)

    def _current_stamp(self) -> _Stamp:
        status = os.fstat(self._descriptor)
        return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
