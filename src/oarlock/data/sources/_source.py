"""The interface of a table, and what all formats share: column names, limits and tidy text."""

import abc
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock._base.checks import suggest
from oarlock.data.cells import TEXT, ArrowColumn, Cells, Chunk, Mask, in_parallel
from oarlock.data.spelling import as_cells, canonical_numbers, tidy, tidy_name

MAX_COLUMNS = 1000
#: The limit for a line, a record or a cell.
MAX_BYTES = 2_000_000
_CHUNK_CELLS = 2**22
_CHUNK_ROWS = 2**18


class ReadHints(NamedTuple):
    """What the caller knows of a file. It helps to tell a header from a title or from a row."""

    #: Columns that the caller will ask for.
    names: Sequence[str] = ()
    #: The label, which a file without a header may lack.
    label: str | None = None
    #: How many columns the training files had if they had no header, and otherwise 0.
    headerless_columns: int = 0
    #: A key of `FORMATS`, which overrides the format that the file's name tells.
    format: str | None = None


class Block(NamedTuple):
    """Some rows, as a format has read them."""

    rows: int
    #: One array for each column that was asked for.
    arrays: Sequence[ArrowColumn]


class ColumnError(ValueError):
    """One column cannot be read. How to leave it out depends on the caller."""

    def with_advice(self, how: str) -> str:
        return f"{self.args[0]} Change the column, or leave it out {how}."

    def __str__(self) -> str:
        return self.with_advice("with --ignore")


def verbatim_key(name: str) -> str:
    """Returns the key under which `Source.chunks` gives a column's text as it was written."""
    return f"={name}"


class Source(abc.ABC):
    """A table whose column names are known, and whose rows can be read any number of times.

    A subclass calls `_set_header` in its constructor, and implements `_read` and `digest`.

    Attributes:
        name: What to call the table in messages.
        columns: The names of its columns.
        remarks: Sentences for the user about how it was understood.
    """

    #: Whether rows leave out their missing values, so that a whole column may be absent.
    is_sparse = False
    has_header = True
    #: Whether a cell can be a list, and need not spell one as text.
    has_lists = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.columns: list[str] = []
        self.remarks: list[str] = []
        #: Both are by the case-folded name.
        self._spellings: dict[str, str] = {}
        self._positions: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return _folded(name) in self._positions

    def find(self, name: str) -> str:
        """Returns the table's spelling of a column's name, which may be in any letter case."""
        if name not in self:
            raise ValueError(f"{self.name} has no column {name!r}. {self._suggest(name)}")
        return self._spellings[_folded(name)]

    def chunks(self, names: Sequence[str], verbatim: Sequence[str] = ()) -> Iterator[Chunk]:
        """Yields all rows in order, as the text that a ready model reads.

        Args:
            names: The columns to give in their canonical spelling.
            verbatim: The columns to give as they were written, each under its `verbatim_key`.
        """
        for chunk in self._tidy_chunks(names, verbatim):
            spelled = in_parallel(canonical_numbers, [chunk[name].array for name in names])
            for name, values in zip(names, spelled, strict=True):
                chunk[name] = Cells(values, chunk[name].codes)
            yield chunk

    def arrays(self, names: Sequence[str]) -> Iterator[dict[str, ArrowColumn]]:
        """Yields all rows in order, with the values and the types that the format stores."""
        position_of = self._locate(names)
        positions = sorted(set(position_of.values()))
        for block in self._read_stored(positions, chunk_rows(len(positions))):
            by_position = dict(zip(positions, block.arrays, strict=True))
            present = {name: by_position[position] for name, position in position_of.items()}
            yield {name: present.get(name, pa.nulls(block.rows)) for name in names}

    def holds_text(self, name: str) -> bool:
        """Returns whether the format says that a column is text, even if it looks like numbers."""
        return False

    def blank_rows(self, first_row: int, arrays: Sequence[ArrowColumn]) -> Mask:
        """Returns which rows of `arrays`, read from `first_row` on, a spreadsheet left empty."""
        return np.zeros(len(arrays[0]), bool)

    def is_file(self, path: Path) -> bool:
        """Returns whether the table is read from this file, under whatever name."""
        return False

    @abc.abstractmethod
    def digest(self) -> str:
        """Returns a SHA-256 of the contents, by which a run recognises its data."""

    @abc.abstractmethod
    def _read(self, positions: list[int], max_rows: int) -> Iterator[Block]:
        """Yields the columns at these positions of the header, `max_rows` at a time at most."""

    def _read_stored(self, positions: list[int], max_rows: int) -> Iterator[Block]:
        """Serves `arrays`. A format whose `_read` turns some values into text overrides it."""
        return self._read(positions, max_rows)

    def _set_header(self, header: Sequence[str | None]) -> None:
        """Names the columns. One without a name, such as pandas's row numbers, is left out."""
        self._check_width(len(header))
        for position, written in enumerate(header):
            name = tidy_name(written or "")
            if name in self:
                raise ValueError(
                    f"{self.name} has the column {name!r} twice. Rename or remove one."
                )
            if name:
                self._spellings[name.casefold()] = name
                self._positions[name.casefold()] = position
                self.columns.append(name)

    def _position(self, name: str) -> int:
        return self._positions[self.find(name).casefold()]

    def _locate(self, names: Sequence[str]) -> dict[str, int]:
        """Returns each column's position. Only a sparse table may lack some of them."""
        return {name: self._position(name) for name in names if name in self or not self.is_sparse}

    def _tidy_chunks(
        self, names: Sequence[str], verbatim: Sequence[str] = ()
    ) -> Iterator[dict[str, Cells]]:
        """Does all of `chunks` but for the canonical spelling of numbers."""
        position_of = self._locate([*names, *verbatim])
        positions = sorted(set(position_of.values()))
        for block in self._read(positions, chunk_rows(len(positions))):
            by_position = dict(zip(positions, in_parallel(as_cells, block.arrays), strict=True))
            written = {name: by_position[position] for name, position in position_of.items()}
            for absent in {*names, *verbatim} - written.keys():
                written[absent] = Cells.from_arrow(pa.nulls(block.rows, TEXT))
            tidied = in_parallel(functools.partial(self._tidy_column, written), names)
            chunk = dict(zip(names, tidied, strict=True))
            yield chunk | {verbatim_key(name): written[name] for name in verbatim}

    def _tidy_column(self, written: Mapping[str, Cells], name: str) -> Cells:
        return self._tidy(name, written[name])

    def _tidy(self, name: str, cells: Cells) -> Cells:
        """Removes what saving may have added. A format with habits of its own extends this."""
        longest = pc.max(pc.binary_length(cells.array)).as_py() or 0
        if longest > MAX_BYTES:
            raise ColumnError(
                f"{self.name}: column {name!r} has a cell of over {MAX_BYTES:,} bytes, which is "
                "the limit."
            )
        return Cells(tidy(cells.array), cells.codes)

    def _check_width(self, count: int) -> None:
        if count > MAX_COLUMNS:
            raise ValueError(
                f"{self.name} has {count:,} columns, over the limit of {MAX_COLUMNS:,}."
            )

    def _suggest(self, name: str) -> str:
        """Returns advice for a user who has asked for a column that is not there."""
        return suggest(name, self.columns)

    def _nested_error(self, name: object, contents: object) -> ColumnError:
        return ColumnError(
            f"{self.name}: column {name!r} holds {contents}, and a cell must be a value or a list "
            "of values."
        )


class FileSource(Source):
    """A table in a file. Every entry of `FORMATS` has this constructor.

    Args:
        name: The file as the user named it, which may be in an object store.
        path: The file, or its copy on this machine.
        hints: What the caller knows of it.
    """

    def __init__(self, name: str, path: Path, hints: ReadHints) -> None:
        super().__init__(name)
        self.path = path

    def is_file(self, path: Path) -> bool:
        return path.exists() and self.path.samefile(path)

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def chunk_rows(num_columns: int) -> int:
    """Returns how many rows to read at a time."""
    return min(_CHUNK_ROWS, _CHUNK_CELLS // max(num_columns, 1))


def is_string_type(dtype: pa.DataType) -> bool:
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def _folded(name: str) -> str:
    return tidy_name(name).casefold()
