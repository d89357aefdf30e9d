"""Files that are either on this machine or in an object store, behind one set of functions.

A store is reached through fsspec's methods for a single file. Its methods for many files, which
UPath also calls, take a * or a [ in a name for a pattern, and users' names have those.
"""

import concurrent.futures
import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias, TypeVar

from oarlock._base.files import replacing, sync
from oarlock._base.object_stores import filesystem, is_remote, opened_store, reaching

__all__ = [
    "Location",
    "copy_folder",
    "create",
    "exists",
    "fetched",
    "filesystem",
    "is_remote",
    "join",
    "names",
    "reaching",
    "read",
    "read_part",
    "remove",
    "remove_file",
    "share",
    "uploading",
    "write",
]

#: A local path, or an s3:// or gs:// URL.
Location: TypeAlias = str | os.PathLike[str]

_File = TypeVar("_File")
_TRANSFERS_AT_ONCE = 8


def join(base: Location, *names: str) -> str | Path:
    """The location of `names` under `base`. A URL stays a string, as a Path would drop a slash."""
    if is_remote(base):
        without_last_slash = re.sub("(?<=[^:/])/+$", "", os.fspath(base))
        return "/".join([without_last_slash, *names])
    return Path(base, *names)


def names(folder: Location) -> set[str]:
    """The names of a folder's files and folders. There are none if it is absent."""
    if not is_remote(folder):
        return set(os.listdir(folder)) if os.path.isdir(folder) else set()
    try:
        with opened_store(folder) as (store, path):
            keys = store.ls(path, detail=False)
    except FileNotFoundError:
        return set()
    return {key[len(path) :].strip("/") for key in keys} - {""}


def exists(location: Location) -> bool:
    """Whether there is a file or a folder."""
    if not is_remote(location):
        return os.path.exists(location)
    with opened_store(location) as (store, path):
        return store.exists(path)


def read(file: Location) -> bytes:
    """All of a file."""
    if not is_remote(file):
        return Path(file).read_bytes()
    with opened_store(file) as (store, path):
        return store.cat_file(path)


def read_part(file: Location, start: int, size: int) -> bytes:
    """The `size` bytes from `start` on, or fewer if the file ends sooner."""
    if not is_remote(file):
        with open(file, "rb") as local:
            return os.pread(local.fileno(), size, start)
    with opened_store(file) as (store, path):
        return store.cat_file(path, start=start, end=start + size)


def write(file: Location, contents: bytes) -> None:
    """Write all of a file or nothing. Missing folders are made."""
    if is_remote(file):
        with opened_store(file) as (store, path):
            store.pipe_file(path, contents)
        return
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(file)) as partial:
        partial.write_bytes(contents)


def create(file: Location, contents: bytes) -> None:
    """Write a file that must be new. Of several writers at once, exactly one succeeds.

    Raises:
        FileExistsError: Somebody else has written the file.
    """
    if not is_remote(file):
        with open(file, "xb") as local:
            local.write(contents)
        return
    try:
        with opened_store(file) as (store, path):
            store.pipe_file(path, contents, mode="create")
    except OSError:
        # Stores word a failed condition in different ways. It also fails when the client repeats
        # a request that had succeeded, but whose answer was lost.
        if not exists(file):
            raise
        if read(file) != contents:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), file) from None


def remove(folder: Location) -> None:
    """Remove a folder with all that is in it."""
    if not is_remote(folder):
        shutil.rmtree(folder)
        return
    with opened_store(folder) as (store, path):
        _for_each(store.rm_file, store.find(path))


def remove_file(file: Location) -> None:
    """Remove one file."""
    if not is_remote(file):
        os.remove(file)
        return
    with opened_store(file) as (store, path):
        store.rm_file(path)


def share(source: Location, target: Location) -> None:
    """Give a file that will never change a second name, which outlasts the first.

    On a disk this is a hard link where there can be one, and otherwise a copy. A store makes the
    copy itself. Either both files are on a disk, or both are in one kind of store.
    """
    if is_remote(target):
        with opened_store(target) as (store, path):
            store.cp_file(filesystem(os.fspath(source))[1], path)
        return
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    # Copying over an earlier link would write into the source.
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(Path(target))


def copy_folder(source: Location, target: Location) -> None:
    """Copy a folder's contents into another, which may exist."""
    with fetched(source) as original, uploading(target) as copy:
        shutil.copytree(original, copy, dirs_exist_ok=True)


@contextlib.contextmanager
def fetched(source: Location, only: Callable[[str], bool] = lambda _: True) -> Iterator[Path]:
    """Give a local path that has the file or folder `source`, for as long as the block lasts.

    Args:
        source: A local one is given as it is.
        only: Picks the files to download from a folder, by their paths within it.
    """
    if not is_remote(source):
        yield Path(source)
        return
    with _scratch_path(source) as local:
        _download(source, local, only)
        yield local


@contextlib.contextmanager
def uploading(target: Location) -> Iterator[Path]:
    """Give a local path at which to make a file or folder. It goes to `target` if all went well."""
    if not is_remote(target):
        yield Path(target)
        return
    # A store that is out of reach should fail before the work is done, and not after.
    with opened_store(target) as (store, path):
        pass
    with _scratch_path(target) as local:
        yield local

        def upload(file: Path) -> None:
            store.put_file(str(file), "/".join([path, *file.relative_to(local).parts]))

        with reaching(target):
            _for_each(upload, filter(Path.is_file, [local, *local.rglob("*")]))


def _download(source: Location, local: Path, only: Callable[[str], bool]) -> None:
    with opened_store(source) as (store, path):
        keys = [key for key in store.find(path) if not key.endswith("/")]
        if not keys:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(source))

        def download(key: str) -> None:
            relative = key[len(path) :].lstrip("/")
            if not only(relative):
                return
            # A key is any text, and this one would lead out of the folder.
            if ".." in relative.split("/"):
                raise ValueError(f"{source} has an object named {relative!r}. Remove it.")
            (local / relative).parent.mkdir(parents=True, exist_ok=True)
            store.get_file(key, str(local / relative))

        _for_each(download, [path] if path in keys else keys)


@contextlib.contextmanager
def _scratch_path(url: Location) -> Iterator[Path]:
    """A temporary path that ends as `url` does, since a file's ending tells its format."""
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        yield Path(folder, Path(url).name.strip(".") or "_")


def _for_each(transfer: Callable[[_File], object], files: Iterable[_File]) -> None:
    with concurrent.futures.ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as pool:
        list(pool.map(transfer, files))
