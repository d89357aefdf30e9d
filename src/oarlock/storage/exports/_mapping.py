"""A weights file in memory, no byte of which is used before it has matched its checksum."""

import base64
import functools
import os
import threading
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")

#: Each block has a checksum of its own, so that reading a row costs one block and not the table.
BLOCK_BYTES = 2**18
#: A file up to this size is copied and checked whole. A larger one is mapped.
_MOST_COPIED = 2**24


def checksums_of(path: Path) -> str:
    """The CRC-32 of each block as four little-endian bytes, in Base64."""
    with path.open("rb") as file:
        blocks = iter(functools.partial(file.read, BLOCK_BYTES), b"")
        return base64.b64encode(np.fromiter(map(zlib.crc32, blocks), "<u4").tobytes()).decode()


class MappedFile:
    """The bytes of a file, as they were when it was written.

    Args:
        checksums: As `checksums_of` gives them. Older exports have none.
        damaged: Makes the error for a cause.
    """

    def __init__(
        self, path: Path, checksums: str | None, damaged: Callable[[str], Exception]
    ) -> None:
        self._name, self._damaged = path.name, damaged
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp, self._lock = self._current_stamp(), threading.Lock()
        self._is_mapped = self._stamp[0] > _MOST_COPIED
        with open(self._descriptor, "rb", closefd=False) as file:
            whole = np.memmap(file, mode="r") if self._is_mapped else np.fromfile(file, np.uint8)
        self.data: NDArray[np.uint8] = np.asarray(whole)
        self._checksums = np.frombuffer(base64.b64decode(checksums or ""), "<u4")
        self._has_checksums, self._has_changed = checksums is not None, False
        self._is_checked = np.full(-(-len(self.data) // BLOCK_BYTES), not self._has_checksums)
        if self._has_checksums and len(self._checksums) != len(self._is_checked):
            raise damaged(f"{self._name} has another size than it had")
        if not self._is_mapped:
            self._check(np.arange(len(self._is_checked)))

    def copy(self, part: NDArray[Any]) -> NDArray[Any]:
        """Of a contiguous array that lies in `data`."""
        start = self._offset(part)
        blocks = np.arange(start // BLOCK_BYTES, -(-(start + part.nbytes) // BLOCK_BYTES))
        return self._read(blocks, part.copy) if part.size else part.copy()

    def rows(self, table: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
        """`table[ids]`, of a contiguous array that lies in `data`."""
        if not self._is_mapped:
            return table[ids]
        size = table.strides[0]
        starts = self._offset(table) + size * ids.astype(np.int64).reshape(-1, 1)
        places = starts + np.append(np.arange(0, size, BLOCK_BYTES), size - 1)
        return self._read(places.ravel() // BLOCK_BYTES, lambda: table[ids])

    def _read(self, blocks: NDArray[Any], read: Callable[[], _T]) -> _T:
        """A mapping shows what is later written into its file, so the file is watched."""
        if not self._is_mapped:
            return read()
        while True:
            with self._lock:
                if (stamp := self._current_stamp()) != self._stamp:
                    self._distrust(stamp)
                self._check(blocks)
            result = read()
            if self._current_stamp() == stamp:
                return result

    def _distrust(self, stamp: tuple[int, int, int]) -> None:
        """Renaming or deleting the file changes its last stamp too, and does no harm."""
        if stamp[0] != self._stamp[0] or (not self._has_checksums and stamp[1] != self._stamp[1]):
            raise self._overwritten()
        self._is_checked[:] = not self._has_checksums
        self._stamp, self._has_changed = stamp, True

    def _check(self, blocks: NDArray[Any]) -> None:
        unchecked = blocks[~self._is_checked[blocks]]
        for block in np.unique(unchecked).tolist() if len(unchecked) else ():
            contents = self.data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
            if zlib.crc32(contents.data) != self._checksums[block]:
                if self._has_changed:
                    raise self._overwritten()
                raise self._damaged(f"{self._name} does not match its checksum")
            self._is_checked[block] = True

    def _overwritten(self) -> Exception:
        return OSError(
            f"{self._name} was overwritten while its model was loaded. Load the model again. To "
            "replace a model that is in use, put the new one in a folder of its own."
        )

    def _offset(self, part: NDArray[Any]) -> int:
        return int(part.ctypes.data - self.data.ctypes.data)

    def _current_stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
