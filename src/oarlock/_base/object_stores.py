"""Opens S3 and GCS through fsspec, and turns their clients' many errors into one clear OSError."""

import contextlib
import errno
import os
import re
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

#: By URL scheme, the package that fsspec needs.
_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_FIRST_ANSWER_S = 15
#: The URLs of the buckets that have answered.
_reached: set[str] = set()


def is_remote(location: str | os.PathLike[str]) -> bool:
    """Whether it is a URL, and not a local path."""
    return bool(re.match(r"[a-z][a-z0-9]+://", os.fspath(location)))


def filesystem(url: str, **options: object) -> tuple["AbstractFileSystem", str]:
    """The fsspec file system that has `url`, and the path within it.

    Raises:
        ValueError: The URL is of no supported store, or the store's client is not installed.
    """
    import fsspec

    scheme, _, path = url.partition("://")
    if scheme not in _CLIENTS:
        raise ValueError(f"Cannot open {url}: only s3:// and gs:// stores are supported.")
    if not path.partition("/")[0]:
        raise ValueError(f"{url} names no bucket. Write it as {scheme}://BUCKET/PATH.")
    try:
        # Other processes write to the store too, so a listing does not stay true.
        return fsspec.url_to_fs(url, use_listings_cache=False, **options)
    except ImportError:
        raise ValueError(f"To open {url}, run: pip install {_CLIENTS[scheme]}") from None


@contextlib.contextmanager
def reaching(location: str | os.PathLike[str]) -> Iterator[None]:
    """Within this, a store's failure is an OSError that names `location`.

    Only a missing file is a FileNotFoundError. The first use of a bucket fails quickly, and later
    ones get all of the client's retries. For a local path this does nothing.
    """
    url = os.fspath(location)
    if not is_remote(url):
        yield
        return
    # An unsupported URL is the user's mistake, and no failure of a store.
    filesystem(url)
    try:
        _check_bucket(url)
        yield
    except Exception as error:
        if getattr(error, "filename", None) or not _is_from_a_client(error):
            raise
        raise _explained(error, url) from error


@contextlib.contextmanager
def opened_store(url: str | os.PathLike[str]) -> Iterator[tuple["AbstractFileSystem", str]]:
    """`filesystem(url)`, with the errors of `reaching(url)`."""
    with reaching(url):
        store, path = filesystem(os.fspath(url))
        yield store, path.rstrip("/")


def _check_bucket(url: str) -> None:
    """Ask once for the bucket: clients retry for minutes, and take no bucket for no file."""
    store, path = filesystem(url)
    scheme = url.partition(":")[0]
    bucket = path.partition("/")[0]
    if f"{scheme}://{bucket}" in _reached:
        return
    try:
        if scheme == "s3":
            settings = store.config_kwargs | {"retries": {"max_attempts": 1}}
            impatient, _ = filesystem(url, config_kwargs=settings)
            impatient.info(bucket, timeout=_FIRST_ANSWER_S)
        else:
            # Without the right to the bucket itself, gcsfs's `info` calls an empty one missing.
            store.call("GET", "b/{}/o", bucket, maxResults=1, timeout=_FIRST_ANSWER_S)
    except FileNotFoundError:
        raise OSError(errno.EIO, f"There is no bucket {bucket!r}", url) from None
    except OSError as error:
        # A key may have the right to only a part of its bucket.
        if not (isinstance(error, PermissionError) or str(error).startswith("Forbidden")):
            raise
    _reached.add(f"{scheme}://{bucket}")


def _is_from_a_client(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__package__") for frame in frames}
    return bool(packages & {"fsspec", *_CLIENTS.values()})


def _explained(error: Exception, url: str) -> OSError:
    if isinstance(error, FileNotFoundError):
        return OSError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    message = getattr(error, "strerror", None) or str(error) or "The store does not answer"
    if "credentials" not in message.lower() and not isinstance(error, PermissionError):
        way_out = "Check the credentials, the endpoint and the network"
    elif url.startswith("s3:"):
        way_out = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    else:
        way_out = "Check GOOGLE_APPLICATION_CREDENTIALS"
    one_line = " ".join(message.split()).rstrip(".")
    return OSError(errno.EIO, f"{one_line:.300}. {way_out}", url)
