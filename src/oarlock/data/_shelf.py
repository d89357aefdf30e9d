"""Blocks of bytes on disk, in a file without a name, which goes away however the process ends."""

import os
import tempfile
from pathlib import Path
from typing import Any

from oarlock._base.files import naming


class Shelf:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="oarlock-")  # noqa: SIM115

    def put(self, data: Any) -> int:
        """Returns where it starts."""
        start = self._file.tell()
        with naming(Path(tempfile.gettempdir())):
            self._file.write(data)
            self._file.flush()
        return start

    def get(self, start: int, size: int) -> bytes:
        """From any thread."""
        return os.pread(self._file.fileno(), size, start)

    def get_into(self, start: int, buffer: Any) -> None:
        """As `get`, without an allocation."""
        os.preadv(self._file.fileno(), [buffer], start)

    def close(self) -> None:
        self._file.close()
