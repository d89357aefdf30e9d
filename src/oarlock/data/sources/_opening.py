"""Turns what a user names or passes into sources."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from oarlock._base import notices, remote
from oarlock.data.in_memory import TableLike, is_stream
from oarlock.data.scratch import ScratchFile, explaining_full_disk
from oarlock.data.sources._arrow_stream import StreamSource
from oarlock.data.sources._formats import FORMATS, format_of, format_of_contents
from oarlock.data.sources._frame import FrameSource
from oarlock.data.sources._listing import DataFile, list_files
from oarlock.data.sources._source import ReadHints, Source

#: The name of a file, a folder or a pattern; a list of such names; or a table or an Arrow stream.
Data: TypeAlias = remote.Location | Sequence[remote.Location] | TableLike

#: Of a folder's files, so many get a remark of their own.
_MAX_REMARKS = 10


class EmptyFileError(ValueError):
    """A file has no bytes."""


@contextlib.contextmanager
def open_sources(data: Data, hints: ReadHints) -> Iterator[list[Source]]:
    """Opens all of `data` for the length of the block, and tells the user the sources' remarks."""
    with contextlib.ExitStack() as stack:
        sources = []
        remarks = []
        for part in expand(data):
            try:
                sources.append(stack.enter_context(open_source(part, hints)))
                remarks += sources[-1].remarks
            except EmptyFileError as error:
                # Programs that write shards leave an empty file for a shard without rows.
                remarks.append(str(error))
        if remarks and not sources:
            raise EmptyFileError(remarks[0])
        for remark in remarks[:_MAX_REMARKS]:
            notices.inform(remark)
        if len(remarks) > _MAX_REMARKS:
            notices.inform(f"{len(remarks) - _MAX_REMARKS:,} more files have such a note.")
        yield sources


@contextlib.contextmanager
def open_source(part: DataFile | TableLike, hints: ReadHints) -> Iterator[Source]:
    """Opens one item of `expand`. A pipe, or a file in a store, is copied to disk for the block."""
    if is_stream(part):
        with contextlib.closing(ScratchFile()) as file:
            yield StreamSource("The table", part, file)
    elif not isinstance(part, DataFile):
        yield FrameSource("The table", part)
    else:
        with remote.fetched(part.name) as fetched, _as_regular_file(fetched) as path:
            if not path.stat().st_size:
                raise EmptyFileError(f"{part.name} is empty.")
            file_format = hints.format or format_of(part.name) or format_of_contents(path)
            source = FORMATS[file_format].source(part.name, path, hints)
            source.add_partition(part.partition(), listed=part.partition(part.depth))
            yield source


def expand(data: Data) -> Iterator[DataFile | TableLike]:
    """Yields each file that `data` stands for, or else the table that it is."""
    names = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(names, Sequence) and all(isinstance(name, str | os.PathLike) for name in names):
        for name in names:
            yield from list_files(os.fspath(name))
    else:
        yield data


@contextlib.contextmanager
def _as_regular_file(path: Path) -> Iterator[Path]:
    """A source is read several times, which a pipe cannot be."""
    if path.is_file():
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="oarlock-") as copy:
        with path.open("rb") as pipe, explaining_full_disk():
            shutil.copyfileobj(pipe, copy)
            copy.flush()
        yield Path(copy.name)
