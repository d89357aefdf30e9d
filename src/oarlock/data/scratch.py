"""A temporary file for data that does not fit in memory."""

import os
import tempfile
from pathlib import Path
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

    The file has no name, so the system frees its space however the process ends.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="oarlock-")  # noqa: SIM115

    def append(self, data: pa.Buffer | NDArray[np.uint8]) -> Extent:
        """Writes the bytes at the end of the file, and returns where they are."""
        start = self._file.tell()
        with naming(Path(tempfile.gettempdir())):
            self._file.write(data.data if isinstance(data, np.ndarray) else data)
            self._file.flush()
        return Extent(start, len(data))

    def read(self, extent: Extent) -> bytes:
        return os.pread(self._file.fileno(), extent.size, extent.start)

    def read_into(self, start: int, buffer: NDArray[np.uint8]) -> None:
        """Fills `buffer` with the bytes from `start` on, which saves an allocation."""
        os.preadv(self._file.fileno(), [buffer.data], start)

    def close(self) -> None:
        self._file.close()
