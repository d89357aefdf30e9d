"""A temporary file for data that does not fit in memory."""

import contextlib
import errno
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.files import naming


class Extent(NamedTuple):
    """A range of bytes in a file."""

    start: int
    size: int


class ScratchFile:
    """An append-only file in the temporary folder. Any thread may read from it.

    The file has no name, so the system frees its space however the process ends. On Linux it can
    still be pickled, for another process on the machine to read while this one has it open.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="oarlock-")  # noqa: SIM115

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
        self._file = open(path, "rb")  # type: ignore[assignment]  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: pa.Buffer | NDArray[np.uint8]) -> Extent:
        """Writes the bytes at the end of the file, and returns where they are."""
        start = self._file.tell()
        with explaining_full_disk():
            self._file.write(data.data if isinstance(data, np.ndarray) else data)
            self._file.flush()
        return Extent(start, len(data))

    def append_batch(self, batch: pa.RecordBatch) -> Extent:
        """Writes an Arrow batch with its schema and its dictionaries."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write_batch(batch)
        return self.append(sink.getvalue())

    def read_batch(self, extent: Extent) -> pa.RecordBatch:
        return pa.ipc.open_stream(self.read(extent)).read_next_batch()

    def read(self, extent: Extent) -> bytes:
        return os.pread(self._file.fileno(), extent.size, extent.start)

    def read_into(self, start: int, buffer: NDArray[np.uint8]) -> None:
        """Fills `buffer` with the bytes from `start` on, which saves an allocation."""
        os.preadv(self._file.fileno(), [buffer.data], start)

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
