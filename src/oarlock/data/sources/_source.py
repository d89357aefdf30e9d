"""What all kinds of tables share: their names, their limits, and tidy text."""

import abc
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.checks import suggest
from oarlock.data._cells import TEXT, Cells, Chunk, in_parallel
from oarlock.data._spelling import as_cells, canonical_numbers, tidy, tidy_name

MAX_COLUMNS = 1000
#: For a line, a record or a cell.
MAX_BYTES = 2_000_000
_CHUNK_CELLS, _CHUNK_ROWS = 2**22, 2**18


class Expected(NamedTuple):
    """What the caller will ask for, which tells a header from a title or from a row."""

    names: Sequence[str] = ()
    label: str | None = None
    #: How many columns the training files had, if they had no header.
    unnamed: int = 0
    #: In place of the one that a file's name tells.
    format: str | None = None


class ColumnError(ValueError):
    """One column cannot be read. How to leave it out depends on the caller."""

    def advised(self, how: str) -> str:
        return f"{self.args[0]} Change the column, or leave it out {how}."

    def __str__(self) -> str:
        return self.advised("with --ignore")


class Source(abc.ABC):
    """A table whose column names have been read."""

    #: Whether rows leave out their missing values, so that a whole column may be absent.
    is_sparse = False
    has_header = True
    #: Whether a cell can be a list, and need not spell one as text.
    has_lists = True

    def __init__(self, name: str, path: Path | None) -> None:
        self.name, self.path = name, path
        self.columns: list[str] = []
        #: Sentences for the user.
        self.notes: list[str] = []
        self._positions: dict[str, tuple[str, int]] = {}

    def __contains__(self, name: str) -> bool:
        return tidy_name(name).casefold() in self._positions

    def find(self, name: str) -> str:
        """The column called `name`, in any letter case."""
        if name not in self:
            raise ValueError(f"{self.name} has no column {name!r}. {self._hint(name)}")
        return self._positions[tidy_name(name).casefold()][0]

    def chunks(self, names: Sequence[str], as_written: Sequence[str] = ()) -> Iterator[Chunk]:
        """The named columns' canonical text, in order; and under "=NAME", `as_written`'s own."""
        for chunk in self._tidy_chunks(names, as_written):
            spelled = in_parallel(canonical_numbers, [chunk[name].array for name in names])
            for name, values in zip(names, spelled, strict=True):
                chunk[name] = Cells(values, chunk[name].codes)
            yield chunk

    def _tidy_chunks(
        self, names: Sequence[str], as_written: Sequence[str] = ()
    ) -> Iterator[dict[str, Cells]]:
        wanted, positions, size = self._plan([*names, *as_written])
        for rows, arrays in self._read(positions, size):
            written = dict(zip(positions, in_parallel(as_cells, arrays), strict=True))
            absent = Cells.of(pc.cast([None] * rows, TEXT)) if self.is_sparse else None
            own: Any = {n: written.get(wanted.get(n, -1), absent) for n in (*names, *as_written)}
            tidied = in_parallel(lambda name, own=own: self._tidy(name, own[name]), names)  # type: ignore[misc]
            yield dict(zip(names, tidied, strict=True)) | {f"={n}": own[n] for n in as_written}

    def arrays(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """The named columns in order, with the values and the types that the format has."""
        wanted, positions, size = self._plan(names)
        for rows, arrays in self._read_stored(positions, size):
            stored = dict(zip(positions, arrays, strict=True))
            yield {n: stored[wanted[n]] if n in wanted else pa.nulls(rows) for n in names}

    def holds_text(self, name: str) -> bool:
        """Whether the format says that a column is text, even where it looks like numbers."""
        return False

    def blank_rows(self, first: int, arrays: Sequence[Any]) -> NDArray[np.bool_]:
        """Which rows of `arrays`, from row `first` of the table, are a spreadsheet's leftovers."""
        return np.zeros(len(arrays[0]), bool)

    def digest(self) -> str:
        assert self.path is not None
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @abc.abstractmethod
    def _read(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        """Up to `size` rows at a time: how many, and an Arrow array for each position."""

    def _read_stored(self, positions: list[int], size: int) -> Iterator[tuple[int, Sequence[Any]]]:
        """As `_read`, for a format in which that turns some values into text."""
        return self._read(positions, size)

    def _plan(self, names: Sequence[str]) -> tuple[dict[str, int], list[int], int]:
        """Each name's position, the positions to read, and how many rows at a time."""
        wanted = {
            name: self._position(name) for name in names if name in self or not self.is_sparse
        }
        positions = sorted(set(wanted.values()))
        return wanted, positions, min(_CHUNK_ROWS, _CHUNK_CELLS // max(len(positions), 1))

    def _position(self, name: str) -> int:
        return self._positions[self.find(name).casefold()][1]

    def _name_columns(self, header: Sequence[str | None]) -> None:
        """One without a name, such as the row numbers that pandas writes, is left out."""
        self._check_width(len(header))
        for position, written in enumerate(header):
            if (name := tidy_name(written or "")) in self:
                raise ValueError(
                    f"{self.name} has the column {name!r} twice. Rename or remove one."
                )
            if name:
                self._positions[name.casefold()] = name, position
                self.columns.append(name)

    def _check_width(self, count: int) -> None:
        if count > MAX_COLUMNS:
            raise ValueError(
                f"{self.name} has {count:,} columns, over the limit of {MAX_COLUMNS:,}."
            )

    def _hint(self, name: str) -> str:
        return suggest(name, self.columns)

    def _tidy(self, name: str, cells: Cells) -> Cells:
        if (pc.max(pc.binary_length(cells.values)).as_py() or 0) > MAX_BYTES:
            raise ColumnError(
                f"{self.name}: column {name!r} has a cell of over {MAX_BYTES:,} bytes, which is "
                "the limit."
            )
        return Cells(tidy(cells.values), cells.codes)

    def _refuse_nested(self, name: str, kind: object) -> ColumnError:
        return ColumnError(
            f"{self.name}: column {name!r} holds {kind}, and a cell must be a value or a list of "
            "values."
        )
