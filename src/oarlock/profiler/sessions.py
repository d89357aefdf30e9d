"""Captures in TensorBoard's layout, FOLDER/plugins/profile/SESSION/HOST.xplane.pb."""

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from oarlock._base import remote
from oarlock._base.remote import Location

T = TypeVar("T")

XPLANE = ".xplane.pb"
_CHROME = ".trace.json", ".trace.json.gz"
_SESSIONS = "plugins/profile"
_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


def session_path(folder: Location, session: str) -> str:
    if not _NAME.fullmatch(session):
        raise ValueError(
            f"A session is named by up to 128 letters, digits and _.- marks; got {session!r:.200}."
        )
    return posixpath.join(folder, _SESSIONS, session)


def new_session(folder: Location) -> str:
    """A name from the time, which no capture in `folder` has."""
    stamp, taken = time.strftime("%Y_%m_%d_%H_%M_%S"), set(sessions(folder))
    names = (stamp, *(f"{stamp}_{n}" for n in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


def sessions(folder: Location) -> list[str]:
    names = _names(posixpath.join(folder, _SESSIONS), are_folders=True)
    return [name for name in names if _NAME.fullmatch(name)]


def prepare(folder: Location) -> None:
    """Fail now, and not after a capture, if its folder cannot be made."""
    if remote.is_remote(folder):
        sessions(folder)
    else:
        Path(folder, _SESSIONS).mkdir(parents=True, exist_ok=True)


def write_or_keep(write: Callable[[str], T], folder: Location) -> T:
    """A profile cannot be taken again, so a failure says where else it has been written."""
    try:
        return write(os.fspath(folder))
    except OSError as error:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            spare = tempfile.mkdtemp(prefix="oarlock-profile-")
            undo.callback(shutil.rmtree, spare)
            write(spare)
            undo.pop_all()
            error.strerror = f"{error.strerror}. The profile is kept in {spare}"
        raise


def file_path(session: str, host: str) -> str:
    return posixpath.join(session, re.sub(r"[^\w.-]|^\.", "_", host) + XPLANE)


def host_of(path: str) -> str:
    name = posixpath.basename(path)
    return re.sub(r"(\.xplane\.pb|(\.pt)?(\.trace)?\.json)(\.gz)?$", "", name) or name


def files_in(session: str) -> list[str]:
    """Its profiles, one for each host. JAX writes a Chrome trace beside each, which tells less."""
    names = [name for name in _names(session, are_folders=False) if not name.startswith(".")]
    chosen = [n for n in names if n.endswith(XPLANE)] or [n for n in names if n.endswith(_CHROME)]
    return [posixpath.join(session, name) for name in chosen]


def find(path: Location) -> list[str]:
    """The file itself, or those of a capture, or those of the latest capture under a folder."""
    path = os.fspath(path)
    with remote.reaching(path):
        system, inner = _system(path)
        if not system.exists(inner):
            raise ValueError(f"There is no file or folder {path}.")
        if files := files_in(path) if system.isdir(inner) else [path]:
            return files
        for parent in (posixpath.join(path, below) for below in (_SESSIONS, "profile", "")):
            names = _names(parent, are_folders=True)
            if captures := list(filter(None, (files_in(posixpath.join(parent, n)) for n in names))):
                return max(captures, key=lambda own: (system.modified(_system(own[0])[1]), own))
    raise ValueError(
        f"{path} has no profile: no {XPLANE} or .trace.json file, in it or under {_SESSIONS}/."
    )


@contextlib.contextmanager
def open_file(path: str) -> Iterator[Any]:
    """A store's file is read as a stream, so that a foreign one is refused at its first bytes."""
    with remote.reaching(path):
        system, inner = _system(path)
        # fsspec seeks in a local file, which a pipe does not allow.
        with (system.open if remote.is_remote(path) else open)(inner, "rb") as file:
            yield file


def _system(path: str) -> tuple[Any, str]:
    if remote.is_remote(path):
        return remote.filesystem(path)
    from fsspec.implementations.local import LocalFileSystem

    return LocalFileSystem(), os.path.abspath(path)


def _names(folder: str, *, are_folders: bool) -> list[str]:
    if not remote.is_remote(folder):
        return sorted(n for n in remote.names(folder) if Path(folder, n).is_dir() == are_folders)
    with remote.reaching(folder):
        system, inner = remote.filesystem(folder)
        entries = system.ls(inner, detail=True) if system.isdir(inner) else []
    chosen = (e["name"] for e in entries if (e["type"] == "directory") == are_folders)
    return sorted(posixpath.basename(name.rstrip("/")) for name in chosen)
