"""Turns what a user names into sources: files, folders and patterns, on disk or in a store."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import fsspec

from oarlock._base import notices, remote
from oarlock.data.in_memory import TableLike
from oarlock.data.sources._formats import DEFAULT_FORMAT, FORMATS, format_of
from oarlock.data.sources._frame import FrameSource
from oarlock.data.sources._source import ReadHints, Source

#: The name of a file, a folder or a pattern; a list of such names; or a table in memory.
Data: TypeAlias = remote.Location | Sequence[remote.Location] | TableLike


class EmptyFileError(ValueError):
    """A file has no bytes."""


@contextlib.contextmanager
def open_sources(data: Data, hints: ReadHints) -> Iterator[list[Source]]:
    """Opens all of `data` for the length of the block, and tells the user the sources' remarks."""
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(open_source(part, hints)) for part in expand(data)]
        for source in sources:
            for remark in source.remarks:
                notices.inform(remark)
        yield sources


@contextlib.contextmanager
def open_source(file_or_table: str | TableLike, hints: ReadHints) -> Iterator[Source]:
    """Opens one item of `expand`. A file in an object store is copied to disk for the block."""
    if not isinstance(file_or_table, str):
        yield FrameSource("The table", file_or_table)
        return
    name = file_or_table
    with remote.fetched(name) as path:
        if not path.stat().st_size:
            raise EmptyFileError(f"{name} is empty.")
        file_format = FORMATS[hints.format or format_of(name) or DEFAULT_FORMAT]
        yield file_format.source(name, path, hints)


def expand(data: Data) -> Iterator[str | TableLike]:
    """Yields the name of each file that `data` stands for, or else the table that it is."""
    names = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(names, Sequence) and all(isinstance(name, str | os.PathLike) for name in names):
        for name in names:
            yield from _list_files(os.fspath(name))
    else:
        yield data


def _list_files(name: str) -> list[str]:
    """Returns the one file of that name, or the sorted files of a folder or a pattern."""
    is_remote = remote.is_remote(name)
    if not is_remote and Path(name).is_file():
        return [name]
    store, path = remote.filesystem(name) if is_remote else (fsspec.filesystem("file"), name)
    files = []
    with remote.reaching(name) if is_remote else contextlib.nullcontext():
        if store.isfile(path):
            return [name]
        roots = [path] if store.isdir(path) else store.glob(path)
        for root in roots:
            # The round trip spells the root in the way that `find` spells its results.
            root = fsspec.core.strip_protocol(store.unstrip_protocol(root))
            files += [file for file in store.find(root) if not _is_hidden(file, root)]
    if not files:
        raise ValueError(f"There is no file {'in ' if roots else ''}{name}.")
    spell = store.unstrip_protocol if is_remote else os.path.relpath
    return [spell(file) for file in sorted(files)]


def _is_hidden(file: str, root: str) -> bool:
    """Returns whether a file is no data, like the _SUCCESS and .crc files that Spark leaves."""
    path = PurePosixPath(file)
    return any(part.startswith((".", "_")) for part in (*path.relative_to(root).parts, path.name))
