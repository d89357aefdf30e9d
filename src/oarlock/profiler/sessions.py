"""Where captures are stored: FOLDER/plugins/profile/SESSION/HOST.xplane.pb.

This is TensorBoard's layout. A session is one capture, with a file for each host. Both the code
that writes captures and the code that reads them get their paths here. A folder may be local or in
an object store.
"""

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from oarlock._base import remote
from oarlock._base.remote import Location

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

XPLANE_SUFFIX = ".xplane.pb"
_CHROME_SUFFIXES = ".trace.json", ".trace.json.gz"
_SESSIONS_FOLDER = "plugins/profile"
#: A name may come from a client of a server, so it must not be able to lead out of its folder.
_SESSION_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


def session_path(folder: Location, session: str) -> str:
    """The folder of the session with this name. An invalid name is a ValueError."""
    if not _SESSION_NAME.fullmatch(session):
        raise ValueError(
            "A session's name must have 1 to 128 letters, digits, underscores, dots or hyphens, "
            f"and not start with a dot or a hyphen; got {session!r:.200}."
        )
    return posixpath.join(folder, _SESSIONS_FOLDER, session)


def sessions(folder: Location) -> list[str]:
    """The names of the sessions under a log folder, in order."""
    names = _list(posixpath.join(folder, _SESSIONS_FOLDER), folders=True)
    return [name for name in names if _SESSION_NAME.fullmatch(name)]


def new_session(folder: Location) -> str:
    """A name made from the current time, which no session under `folder` has yet."""
    taken = set(sessions(folder))
    timestamp = time.strftime("%Y_%m_%d_%H_%M_%S")
    name = timestamp
    number = 1
    while name in taken:
        number += 1
        name = f"{timestamp}_{number}"
    return name


def prepare(folder: Location) -> None:
    """Makes or reaches a log folder, so that a bad one fails before a capture and not after it."""
    if remote.is_remote(folder):
        sessions(folder)
    else:
        Path(folder, _SESSIONS_FOLDER).mkdir(parents=True, exist_ok=True)


def write_or_keep(write: Callable[[str], T], folder: Location) -> T:
    """Calls `write(folder)`, and returns its result.

    A profile cannot be taken again. So if the write fails, it is repeated in a temporary folder,
    and the OSError that is raised says where that is.
    """
    try:
        return write(os.fspath(folder))
    except OSError as error:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            fallback = tempfile.mkdtemp(prefix="oarlock-profile-")
            undo.callback(shutil.rmtree, fallback)
            write(fallback)
            undo.pop_all()
            error.strerror = f"{error.strerror}. The profile is kept in {fallback}"
        raise


def file_path(session_folder: str, host: str) -> str:
    """The path of a host's file. Characters that are unsafe in a file's name are replaced."""
    return posixpath.join(session_folder, re.sub(r"[^\w.-]|^\.", "_", host) + XPLANE_SUFFIX)


def host_of(path: str) -> str:
    """The host that a profile is named after: the file's name without its suffixes."""
    name = posixpath.basename(path)
    return re.sub(r"(\.xplane\.pb|(\.pt)?(\.trace)?\.json)(\.gz)?$", "", name) or name


def files_in(session_folder: str) -> list[str]:
    """The paths of a session's profiles, one for each host."""
    names = [name for name in _list(session_folder, folders=False) if not name.startswith(".")]
    profiles = [name for name in names if name.endswith(XPLANE_SUFFIX)]
    # JAX writes a Chrome trace beside each .xplane.pb file, with the same events but no programs.
    if not profiles:
        profiles = [name for name in names if name.endswith(_CHROME_SUFFIXES)]
    return [posixpath.join(session_folder, name) for name in profiles]


def find_files(path: Location) -> list[str]:
    """The profiles that a user means by a path.

    Args:
        path: A profile, a session's folder, or a folder above some sessions, which stands for the
            latest of them.

    Raises:
        ValueError: The path does not exist, or holds no profile.
    """
    path = os.fspath(path)
    with remote.reaching(path):
        filesystem, inner_path = _filesystem(path)
        if not filesystem.exists(inner_path):
            raise ValueError(f"There is no file or folder {path}.")
        if not filesystem.isdir(inner_path):
            return [path]
        files = files_in(path)
        if files:
            return files
        for below in (_SESSIONS_FOLDER, "profile", ""):
            files = _files_of_latest_session(posixpath.join(path, below))
            if files:
                return files
    raise ValueError(
        f"{path} has no profile: no {XPLANE_SUFFIX} or .trace.json file, in it or under "
        f"{_SESSIONS_FOLDER}/."
    )


@contextlib.contextmanager
def open_file(path: str) -> Iterator[BinaryIO]:
    """Opens a file as a stream, so that a large foreign one can be refused at its first bytes."""
    with remote.reaching(path):
        filesystem, inner_path = _filesystem(path)
        # fsspec seeks in a local file, which a pipe does not allow.
        open_stream = filesystem.open if remote.is_remote(path) else open
        with open_stream(inner_path, "rb") as file:
            yield file


def _files_of_latest_session(parent: str) -> list[str]:
    """The profiles of the session in `parent` that was written last, or an empty list."""

    def age_order(files: list[str]) -> tuple[object, list[str]]:
        filesystem, inner_path = _filesystem(files[0])
        return filesystem.modified(inner_path), files

    found = [files_in(posixpath.join(parent, name)) for name in _list(parent, folders=True)]
    return max((files for files in found if files), key=age_order, default=[])


def _filesystem(path: str) -> tuple["AbstractFileSystem", str]:
    """The file system that holds `path`, and the path within it."""
    if remote.is_remote(path):
        return remote.filesystem(path)
    from fsspec.implementations.local import LocalFileSystem

    return LocalFileSystem(), os.path.abspath(path)


def _list(folder: str, *, folders: bool) -> list[str]:
    """The sorted names of either the folders or the files in a folder, which may be absent."""
    if not remote.is_remote(folder):
        names = remote.names(folder)
        return sorted(name for name in names if Path(folder, name).is_dir() == folders)
    with remote.reaching(folder):
        filesystem, inner_path = remote.filesystem(folder)
        entries = filesystem.ls(inner_path, detail=True) if filesystem.isdir(inner_path) else []
    paths = [entry["name"] for entry in entries if (entry["type"] == "directory") == folders]
    return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
