"""Writes arrays past the page cache.

Copying into that cache is most of the processor time that a save takes from training, and it pushes
the user's data out.
"""

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PAGE = 4096


def aligned_like(values: NDArray[Any]) -> NDArray[Any]:
    """An empty array that a disk can read from directly."""
    memory = np.empty(values.nbytes + _PAGE, np.uint8)
    start = -memory.ctypes.data % _PAGE
    return memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)


def as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def write_durably(path: Path, values: NDArray[Any]) -> None:
    data, done = as_bytes(values), 0
    with path.open("wb", buffering=0) as file:
        # Only whole, aligned pages can go directly, and only on some file systems. Whatever is
        # left goes the usual way, which also raises any real error again.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
            done = os.pwrite(file.fileno(), data[: len(data) // _PAGE * _PAGE].data, 0)
        fcntl.fcntl(file, fcntl.F_SETFL, 0)
        while done < len(data):
            done += os.pwrite(file.fileno(), data[done:].data, done)
        os.fsync(file)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def tensorstore_errno(error: BaseException) -> int | None:
    """The system's error number, which TensorStore gives only in its message."""
    found = re.search(r"os_error_code='(\d+)'", str(error))
    return int(found[1]) if found else None
