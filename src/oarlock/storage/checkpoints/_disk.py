"""Writes arrays to a local disk, past the page cache.

Copying into that cache is most of the processor time that a save takes from training, and it pushes
the user's data out.
"""

import contextlib
import fcntl
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import HostArray

_PAGE_BYTES = 4096


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Empty memory that starts on a page, so that a disk can read it directly."""
    memory = np.empty(size + _PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % _PAGE_BYTES
    return memory[start : start + size]


def as_bytes(values: HostArray) -> NDArray[np.uint8]:
    """An array's bytes in row-major order, without a copy if it is contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def write_durably(path: Path, data: NDArray[np.uint8]) -> None:
    """Write a file, and wait until its contents are on the disk."""
    written = 0
    with path.open("wb", buffering=0) as file:
        # Only whole, aligned pages can go directly, and only on some file systems. Whatever is
        # left goes the usual way, which also raises any real error again.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
            whole_pages = data[: len(data) // _PAGE_BYTES * _PAGE_BYTES]
            written = os.pwrite(file.fileno(), whole_pages.data, 0)
        fcntl.fcntl(file, fcntl.F_SETFL, 0)
        while written < len(data):
            written += os.pwrite(file.fileno(), data[written:].data, written)
        os.fsync(file)
