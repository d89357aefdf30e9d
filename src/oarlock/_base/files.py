"""Writes that leave either the whole result or nothing."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole."""
    path = path.resolve()
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        with naming(path):
            _remove_abandoned(path)
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(path: Path) -> None:
    """Removes what processes had written for `path` when they were killed."""
    for partial in path.parent.glob(f".[0-9]*.{glob.escape(path.name)}"):
        _, process, name = partial.name.split(".", 2)
        if name == path.name and re.fullmatch("[0-9]{1,7}", process):
            try:
                # Signal 0 only asks whether the process is there.
                os.kill(int(process), 0)
            except ProcessLookupError:
                partial.unlink(missing_ok=True)
            except PermissionError:
                continue


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system's error for a failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise
