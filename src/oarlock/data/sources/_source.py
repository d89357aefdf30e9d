"""The interface of a table, and what all formats share: column names, partitions and limits."""

import abc
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from oarlock._base.checks import suggest
from oarlock._base.options import option
from oarlock.data.cells import ArrowColumn, Mask
from oarlock.data.spelling import folded_name, is_readable, tidy_name

MAX_COLUMNS = 1000
#: The limit for a line, a record or a cell.
MAX_BYTES = 2_000_000
_CHUNK_CELLS = 2**22
_CHUNK_ROWS = 2**18


class ReadHints(NamedTuple):
    """What the caller knows of a file. It helps to tell a header from a title or from a row."""

    #: Columns that the caller will ask for.
    names: Sequence[str] = ()
    #: The labels, which a file without a header may lack.
    labels: Sequence[str] = ()
    #: How many columns the training files had if they had no header, and otherwise 0.
    headerless_columns: int = 0
    #: A key of `FORMATS`, which overrides the format that the file's name tells.
    format: str | None = None


class Block(NamedTuple):
    """Some rows, as a format has read them."""

    rows: int
    #: One array for each column that was asked for.
    arrays: Sequence[ArrowColumn]


@dataclass
class Cursor:
    """Where reading has got to in a source."""

    #: In the format's own unit, from the first row.
    offset: int = 0


class ColumnError(ValueError):
    """One column cannot be read. How to leave it out depends on the caller."""

    def with_advice(self, how: str) -> str:
        return f"{self.args[0]} Change the column, or leave it out {how}."

    def __str__(self) -> str:
        return self.with_advice(f"with {option('ignore')}")


def verbatim_key(name: str) -> str:
    """Returns the key under which `Source.tables` gives a column's text as it was written."""
    return f"={name}"


class Source(abc.ABC):
    """A table whose column names are known, and whose rows can be read any number of times.

    A subclass calls `_set_header` in its constructor, and implements `_read` and `digest`. One that
    can be read in parts also has `cuts` and `_read_between`.

    Attributes:
        name: What to call the table in messages.
        columns: The names of its columns.
        remarks: Sentences for the user about how it was understood.
        partition: The columns that its folders' names give, each with its one value.
    """

    #: Whether rows leave out their missing values, so that a whole column may be absent.
    is_sparse = False
    has_header = True
    #: Whether a cell can be a list, and need not spell one as text.
    has_lists = True
    #: The bytes of its file, if it has one.
    size = 0

    def __init__(self, name: str) -> None:
        self.name = name
        self.columns: list[str] = []
        self.remarks: list[str] = []
        self.partition: dict[str, str | None] = {}
        #: Both are by the case-folded name. A column of the partition has no position.
        self._spellings: dict[str, str] = {}
        self._positions: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return folded_name(name) in self._spellings

    def find(self, name: str) -> str:
        """Returns the table's spelling of a column's name, which may be in any letter case."""
        if name not in self:
            raise ValueError(f"{self.name} has no column {name!r}. {self._suggest(name)}")
        return self._spellings[folded_name(name)]

    def add_partition(self, values: Mapping[str, str | None], listed: Collection[str]) -> None:
        """Adds the columns that the table lacks. Those not `listed` are read only on request."""
        for written, value in values.items():
            name = tidy_name(written)
            if name not in self:
                self._spellings[name.casefold()] = name
                self.partition[name] = value
                if written in listed:
                    self.columns.append(name)

    def tables(self, names: Sequence[str], verbatim: Sequence[str] = ()) -> Iterator[pa.Table]:
        """Yields all rows in order, for a ready model to read as text.

        Args:
            names: The columns to give.
            verbatim: The columns to give as they were written, each under its `verbatim_key`.
        """
        positions = self._positions_of([*names, *verbatim])
        return self._assemble(self._read(positions), positions, names, verbatim)

    def stored_tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yields all rows in order, with the values and the types that the format stores."""
        positions = self._positions_of(names)
        return self._assemble(self._read_stored(positions), positions, names)

    def cuts(self, part_bytes: int) -> list[int]:
        """Returns the offsets that divide it into parts of about this size, if there are any."""
        return []

    def cursor_near(self, cut: int) -> Cursor:
        """Guesses where reading up to a cut would leave a cursor, without reading all of that."""
        return Cursor(cut)

    def tables_between(
        self, names: Sequence[str], cursor: Cursor, cut: int | None
    ) -> Iterator[pa.Table]:
        """Like `tables`, for the whole rows from the cursor to a cut or the end. It moves along."""
        positions = self._positions_of(names)
        if not cursor.offset and cut is None:
            return self._assemble(self._read(positions), positions, names)
        return self._assemble(self._read_between(positions, cursor, cut), positions, names)

    def holds_text(self, name: str) -> bool:
        """Returns whether the format says that a column is text, even if it looks like numbers."""
        dtype = self._stored_type(self._position(name)) if self._is_stored(name) else pa.null()
        if pa.types.is_dictionary(dtype):
            dtype = dtype.value_type
        return dtype in (pa.string(), pa.large_string(), pa.string_view())

    def blank_rows(self, first_row: int, table: pa.Table) -> Mask | None:
        """Returns which rows of a table, read from `first_row` on, a spreadsheet left empty."""
        return None

    def is_file(self, path: Path) -> bool:
        """Returns whether the table is read from this file, under whatever name."""
        return False

    @abc.abstractmethod
    def digest(self) -> str:
        """Returns a SHA-256 of all of the contents."""

    def digest_of_version_2(self) -> str:
        """Returns the digest that a run of format version 2 has stored for these contents."""
        return self.digest()

    @abc.abstractmethod
    def _read(self, positions: list[int]) -> Iterator[Block]:
        """Yields the columns at these positions of the header, in blocks that fit in memory."""

    def _read_between(
        self, positions: list[int], cursor: Cursor, cut: int | None
    ) -> Iterator[Block]:
        """Serves `tables_between`, in a format that has cuts."""
        raise NotImplementedError

    def _read_stored(self, positions: list[int]) -> Iterator[Block]:
        """Serves `stored_tables`. A format whose `_read` turns values into text overrides it."""
        return self._read(positions)

    def _stored_type(self, position: int) -> pa.DataType:
        """Returns a column's type, or the null type in a format whose columns have none."""
        return pa.null()

    def _interpret(self, name: str, column: ArrowColumn) -> ArrowColumn:
        """Undoes what is particular to this file in how it writes a column's values."""
        return column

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

    def _is_stored(self, name: str) -> bool:
        return folded_name(name) in self._positions

    def _positions_of(self, names: Sequence[str]) -> list[int]:
        """Returns where the stored ones of these columns are. Only a sparse table may lack some."""
        present = [self.find(name) for name in names if name in self or not self.is_sparse]
        return sorted({self._position(name) for name in present if name not in self.partition})

    def _assemble(
        self,
        blocks: Iterable[Block],
        positions: list[int],
        names: Sequence[str],
        verbatim: Sequence[str] = (),
    ) -> Iterator[pa.Table]:
        index_of = {position: index for index, position in enumerate(positions)}

        def column(block: Block, name: str, is_verbatim: bool) -> ArrowColumn:
            position = self._positions.get(folded_name(name))
            if position is None:
                value = self.partition[self.find(name)] if name in self else None
                return pa.repeat(value, block.rows)
            array = block.arrays[index_of[position]]
            if not is_readable(array.type):
                raise self._nested_error(self.find(name), array.type)
            return array if is_verbatim else self._interpret(name, array)

        max_rows = chunk_rows(len(positions))
        for block in blocks:
            table = pa.table(
                {name: column(block, name, False) for name in names}
                | {verbatim_key(name): column(block, name, True) for name in verbatim}
            )
            for start in range(0, block.rows, max_rows):
                yield table.slice(start, max_rows)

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
        self.size = path.stat().st_size

    def is_file(self, path: Path) -> bool:
        return path.exists() and self.path.samefile(path)

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def chunk_rows(num_columns: int) -> int:
    """Returns how many rows to read at a time."""
    return min(_CHUNK_ROWS, _CHUNK_CELLS // max(num_columns, 1))
