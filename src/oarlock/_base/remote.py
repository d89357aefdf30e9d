"""Files that are either on this machine or in an object store, which fsspec reaches."""

import concurrent.futures
import contextlib
import errno
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from oarlock._base.files import replacing

Location = str | os.PathLike[str]

_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_FIRST_ANSWER_S = 15
_FILES_AT_ONCE = 8
#: The buckets that have answered.
_reached: set[str] = set()


def is_remote(path: Location) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]+://", os.fspath(path)))


def join(base: Location, *names: str) -> str | Path:
    """A URL stays a string, since a Path would drop one of its slashes."""
    if is_remote(base):
        return "/".join([re.sub("(?<=[^:/])/+$", "", os.fspath(base)), *names])
    return Path(base, *names)


def filesystem(url: str, **options: Any) -> tuple[Any, str]:
    """The fsspec file system that has `url`, and the path in it."""
    import fsspec

    scheme, _, rest = url.partition("://")
    if scheme not in _CLIENTS:
        raise ValueError(f"Cannot open {url}: only s3:// and gs:// stores are supported.")
    if not rest.partition("/")[0]:
        raise ValueError(f"{url} names no bucket. Write it as {scheme}://BUCKET/PATH.")
    try:
        # Other processes write to the store too, so a listing does not stay true.
        return fsspec.url_to_fs(url, use_listings_cache=False, **options)
    except ImportError:
        raise ValueError(f"To open {url}, run: pip install {_CLIENTS[scheme]}") from None


@contextlib.contextmanager
def reaching(url: Location) -> Iterator[None]:
    """Within this, a store's failure is an OSError that names `url`. A local path is left alone.

    Only a missing file is a FileNotFoundError. The first use of a bucket fails quickly; later ones
    get all of the client's retries.
    """
    if not is_remote(url := os.fspath(url)):
        yield
        return
    filesystem(url)
    try:
        _greet(url)
        yield
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        packages = {frame.f_globals.get("__package__") for frame in frames}
        if getattr(error, "filename", None) or not packages & {"fsspec", "s3fs", "gcsfs"}:
            raise
        raise _explained(error, url) from error


def names(folder: Location) -> set[str]:
    """Its files and folders. There are none if it is absent."""
    if not is_remote(folder):
        return set(os.listdir(folder)) if os.path.isdir(folder) else set()
    with contextlib.suppress(FileNotFoundError), _store(folder) as (system, path):
        found = system.ls(path, detail=False)
        return {name[len(path) :].strip("/") for name in found} - {""}
    return set()


def exists(path: Location) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with _store(path) as (system, inner):
        return system.exists(inner)


def read(file: Location) -> bytes:
    if not is_remote(file):
        return Path(file).read_bytes()
    with _store(file) as (system, path):
        return system.cat_file(path)


def read_part(file: Location, start: int, size: int) -> bytes:
    """Fewer bytes if the file ends sooner."""
    if not is_remote(file):
        with open(file, "rb") as local:
            return os.pread(local.fileno(), size, start)
    with _store(file) as (system, path):
        return system.cat_file(path, start=start, end=start + size)


def write(file: Location, contents: bytes) -> None:
    """All of it or nothing. Missing folders are made."""
    if is_remote(file):
        with _store(file) as (system, path):
            system.pipe_file(path, contents)
        return
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(file)) as partial:
        partial.write_bytes(contents)


def remove(url: Location) -> None:
    """A folder with all that is in it, or a store's file."""
    if not is_remote(url):
        shutil.rmtree(url)
        return
    with _store(url) as (system, path):
        # The methods for many files would take a * or a [ in a name for a pattern.
        _for_each(system.rm_file, system.find(path))


def remove_file(file: Location) -> None:
    if not is_remote(file):
        os.remove(file)
        return
    with _store(file) as (system, path):
        system.rm_file(path)


def copy_folder(source: Location, target: Location) -> None:
    with fetched(source) as original, uploading(target) as copy:
        shutil.copytree(original, copy, dirs_exist_ok=True)


@contextlib.contextmanager
def fetched(source: Location, only: Callable[[str], bool] = lambda _: True) -> Iterator[Path]:
    """A local path with that file or folder. `only` picks a folder's files by their names in it."""
    if not is_remote(source):
        yield Path(source)
        return
    with _scratch(source) as local:
        with _store(source) as (system, path):
            found = [name for name in system.find(path) if not name.endswith("/")]
            if not found:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(source))

            def fetch(name: str) -> None:
                if not only(inner := name[len(path) :].lstrip("/")):
                    return
                # A key is any text, and this one would lead out of the folder.
                if ".." in inner.split("/"):
                    raise ValueError(f"{source} has an object named {inner!r}. Remove it.")
                (local / inner).parent.mkdir(parents=True, exist_ok=True)
                system.get_file(name, str(local / inner))

            _for_each(fetch, [path] if path in found else found)
        yield local


@contextlib.contextmanager
def uploading(target: Location) -> Iterator[Path]:
    """A local path at which to make a file or folder, which goes to `target` if all went well."""
    if not is_remote(target):
        yield Path(target)
        return
    # A store that is out of reach fails before the work.
    with _store(target) as (system, path):
        pass
    with _scratch(target) as local:
        yield local

        def put(file: Path) -> None:
            system.put_file(str(file), "/".join([path, *file.relative_to(local).parts]))

        with reaching(target):
            _for_each(put, filter(Path.is_file, [local, *local.rglob("*")]))


@contextlib.contextmanager
def _store(url: Location) -> Iterator[tuple[Any, str]]:
    with reaching(url):
        system, path = filesystem(os.fspath(url))
        yield system, path.rstrip("/")


@contextlib.contextmanager
def _scratch(url: Location) -> Iterator[Path]:
    """A path that ends as `url` does, since a file's ending tells its format."""
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        yield Path(folder, Path(url).name.strip(".") or "_")


def _for_each(transfer: Callable[[Any], object], files: Iterable[Any]) -> None:
    with concurrent.futures.ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(transfer, files))


def _greet(url: str) -> None:
    """Clients retry for minutes, and take a missing bucket for a missing file."""
    system, path = filesystem(url)
    bucket = path.partition("/")[0]
    if (key := f"{url.partition(':')[0]}://{bucket}") in _reached:
        return
    if url.startswith("s3:"):
        settings = system.config_kwargs | {"retries": {"max_attempts": 1}}
        system, _ = filesystem(url, config_kwargs=settings)
    try:
        system.info(bucket, timeout=_FIRST_ANSWER_S)
    except FileNotFoundError:
        raise OSError(errno.EIO, f"There is no bucket {bucket!r}", url) from None
    except OSError as error:
        # A key may have the right to only a part of its bucket.
        if not (isinstance(error, PermissionError) or str(error).startswith("Forbidden")):
            raise
    _reached.add(key)


def _explained(error: Exception, url: str) -> OSError:
    if isinstance(error, FileNotFoundError):
        return OSError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    said = getattr(error, "strerror", None) or str(error) or "The store does not answer"
    way_out = "Check the credentials, the endpoint and the network"
    if "credentials" in said.lower() or isinstance(error, PermissionError):
        keys = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        way_out = f"Check {keys if url.startswith('s3:') else 'GOOGLE_APPLICATION_CREDENTIALS'}"
    return OSError(errno.EIO, f"{' '.join(said.split()).rstrip('.'):.300}. {way_out}", url)
