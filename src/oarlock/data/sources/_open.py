"""From what a user names to sources: files, folders and patterns, here or in an object store."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from oarlock._base import remote
from oarlock.data.sources._delimited import Delimited
from oarlock.data.sources._records import JsonLines
from oarlock.data.sources._source import Expected, Source
from oarlock.data.sources._tfrecord import TfRecord
from oarlock.data.sources._typed import Frame, Parquet

FORMATS = {
    "csv": r"\.csv(\.gz)?$",
    "tsv": r"\.tsv(\.gz)?$",
    "parquet": r"\.(parquet|pq)$",
    "json": r"\.(jsonl|ndjson|json)(\.gz)?$",
    "tfrecord": r"\.tfrecords?(\.gz)?(-\d+-of-\d+)?(\.gz)?$",
}
_TYPED: dict[str | None, Any] = {"parquet": Parquet, "json": JsonLines, "tfrecord": TfRecord}


class EmptyError(ValueError):
    """A file has no bytes."""


@contextlib.contextmanager
def opened(data: Any, expected: Expected, note: Callable[[str], None]) -> Iterator[list[Source]]:
    """`data` is a table, a name or a list of names. Files in a store are copied here meanwhile."""
    if (names := names_in(data)) is None:
        yield [Frame("The table", data)]
        return
    with contextlib.ExitStack() as stack:
        sources = [
            _source(file, stack.enter_context(remote.fetched(file)), expected)
            for name in names
            for file in files_of(os.fspath(name))
        ]
        for source in sources:
            for text in source.notes:
                note(text)
        yield sources


def names_in(data: Any) -> Sequence[remote.Location] | None:
    """None for a table."""
    names = [data] if isinstance(data, str | os.PathLike) else data
    are_names = isinstance(names, Sequence) and all(isinstance(n, str | os.PathLike) for n in names)
    return names if are_names else None


def files_of(name: str) -> list[str]:
    """Those of a folder or a pattern are sorted, and hidden ones and markers are left out."""
    is_remote = remote.is_remote(name)
    if not is_remote and Path(name).is_file():
        return [name]
    store, path = remote.filesystem(name) if is_remote else (fsspec.filesystem("file"), name)
    with remote.reaching(name) if is_remote else contextlib.nullcontext():
        if store.isfile(path):
            return [name]
        roots = [path] if store.isdir(path) else store.glob(path)
        found = sorted(
            file
            for root in map(store._strip_protocol, roots)
            for file in store.find(root)
            if not _is_hidden(PurePosixPath(file), root)
        )
    if not found:
        raise ValueError(f"There is no file {'in ' if roots else ''}{name}.")
    return [store.unstrip_protocol(file) if is_remote else os.path.relpath(file) for file in found]


def format_of(name: str) -> str | None:
    return next((kind for kind, ending in FORMATS.items() if re.search(ending, name.lower())), None)


def check_destination(name: str) -> None:
    if format_of(name) not in ("csv", "tsv", "parquet"):
        raise ValueError(f"{name} must end in .csv, .tsv, .csv.gz, .tsv.gz or .parquet.")
    if Path(name).is_dir():
        raise ValueError(f"{name} is a folder. Name a file.")


def _is_hidden(file: PurePosixPath, root: str) -> bool:
    """Such as the _SUCCESS and .crc files that Spark leaves."""
    return any(part.startswith((".", "_")) for part in (*file.relative_to(root).parts, file.name))


def _source(name: str, path: Path, expected: Expected) -> Source:
    if not path.stat().st_size:
        raise EmptyError(f"{name} is empty.")
    if (kind := expected.format or format_of(name)) in _TYPED:
        return _TYPED[kind](name, path)
    return Delimited(name, path, expected, has_tabs=kind == "tsv")
