"""A temporary file for data that does not fit in memory."""

import contextlib
import errno
import functools
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.files import naming

_PIECE_BYTES = 2**22


class Extent(NamedTuple):
    """A range of bytes in a file."""

    start: int
    size: int


class ScratchFile:
    """An append-only file in the temporary folder. Any thread may read from it.

    The file has no name, so the system frees its space however the process ends. On Linux it can
    still be pickled, for another process on the machine to read while this one has it open.

    Args:
        copy: A file that `copy_to` has written, to read in place of making a new one.
    """

    def __init__(self, copy: Path | None = None) -> None:
        self._file: BinaryIO
        if copy is None:
            self._file = tempfile.TemporaryFile(prefix="oarlock-")  # noqa: SIM115
        else:
            self._file = copy.open("rb")

    def __getstate__(self) -> tuple[str, int]:
        descriptor = self._file.fileno()
        return f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino

    def __setstate__(self, state: tuple[str, int]) -> None:
        path, inode = state
        if not os.path.exists(path) or os.stat(path).st_ino != inode:
            raise OSError(
                "A pickled reader works only on Linux, and only while the original is alive in a "
                "process on the same machine. Make a reader in this process."
            )
        self._file = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def append(self, data: bytes | pa.Buffer | NDArray[np.uint8]) -> Extent:
        """Writes the bytes at the end of the file, and returns where they are."""
        start = self._file.tell()
        with explaining_full_disk():
            self._file.write(data.data if isinstance(data, np.ndarray) else data)
            self._file.flush()
        return Extent(start, len(data))

    def read(self, extent: Extent) -> bytes:
        return os.pread(self._file.fileno(), extent.size, extent.start)

    def read_into(self, start: int, buffer: NDArray[np.uint8]) -> None:
        """Fills `buffer` with the bytes from `start` on, which saves an allocation."""
        os.preadv(self._file.fileno(), [buffer.data], start)

    def checksum(self) -> int:
        return functools.reduce(google_crc32c.extend, self._pieces(), 0)

    def copy_to(self, path: Path) -> int:
        """Writes all of the file to `path`, and returns its `checksum`."""
        checksum = 0
        with path.open("wb") as copy:
            for piece in self._pieces():
                copy.write(piece)
                checksum = google_crc32c.extend(checksum, piece)
        return checksum

    def _pieces(self) -> Iterator[bytes]:
        return (self.read(Extent(n, _PIECE_BYTES)) for n in range(0, self.size, _PIECE_BYTES))

    def close(self) -> None:
        # Closing would try once more to write what a full disk has refused.
        with contextlib.suppress(OSError):
            self._file.close()


@contextlib.contextmanager
def explaining_full_disk() -> Iterator[None]:
    """Names the temporary folder in the block's OSError, with the way out if it is full."""
    try:
        with naming(tempfile.gettempdir()):
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.strerror = (
                f"{error.strerror}. The data is kept here while it is used, so set TMPDIR to a "
                "folder with more room"
            )
        raise
