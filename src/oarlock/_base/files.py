"""Writes of local files that leave either the whole result or nothing."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a hidden path to write to, which takes the place of `path` when the block ends well."""
    path = path.resolve()
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        with naming(path):
            _remove_abandoned(path)
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Put `path` into an OSError, since the system's error for a failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(path: Path) -> None:
    """Remove the hidden files that processes were writing for `path` when they were killed."""
    for partial in path.parent.glob(f".[0-9]*.{glob.escape(path.name)}"):
        _, process, name = partial.name.split(".", 2)
        is_ours = name == path.name and re.fullmatch("[0-9]{1,7}", process)
        if is_ours and not _is_running(int(process)):
            partial.unlink(missing_ok=True)


def _is_running(process_id: int) -> bool:
    try:
        # Signal 0 only asks whether the process is there.
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
