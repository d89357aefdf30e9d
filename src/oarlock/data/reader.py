"""Files as batches, for a model of the user's own."""

import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from oarlock._base.checks import check_choice, check_integer, suggest
from oarlock.data._casts import CellError, cast, schema_of
from oarlock.data._cells import in_parallel
from oarlock.data._piles import Batches
from oarlock.data._table_piles import TablePiles
from oarlock.data.sources import ColumnError, Expected, Source, opened
from oarlock.data.sources._open import FORMATS, EmptyError, files_of, format_of, names_in


class Reader:
    """Reads files that may be larger than memory. Call it with an epoch for that epoch's batches.

    A batch is an Arrow table, and follows from the columns' data, the seed, the epoch and its
    position alone. So `Trainer.train` takes a reader as its data, and resumes without reading up
    to its place. The files are parsed once, now, into the temporary folder.

    Args:
        data: A file, a folder or a pattern, or a list of them; or a table in memory. Files are
            CSV, TSV, JSON Lines, Parquet or TFRecord, on a disk or in s3:// or gs://.
        columns: The type of each column to read: `int`, `float`, `bool`, `str` or `bytes`, or a
            list of one, such as `list[str]`. They come as int64, float32 and so on.
        batch_size: Rows in each batch but the last.
        shuffle: Whether each epoch has all rows in a new order. Otherwise they keep the files'.
        drop_remainder: Leaves out a last batch that is short.
        shard: `(index, count)`, to read only every count-th file, from that index on.
        format: "csv", "tsv", "json", "parquet" or "tfrecord", for files whose names do not say.

    Attributes:
        rows: How many were read.
    """

    def __init__(
        self,
        data: Any,
        columns: Mapping[str, Any],
        batch_size: int,
        *,
        shuffle: bool,
        seed: int = 0,
        drop_remainder: bool = False,
        shard: tuple[int, int] | None = None,
        format: str | None = None,
    ) -> None:
        schema, seed = schema_of(columns), check_integer("seed", seed, 0, 2**64 - 1)
        self._batch_size = check_integer("batch_size", batch_size, 1)
        self._seed, self._drops = seed if shuffle else None, drop_remainder
        self._functions: tuple[Callable[[Any], Any], ...] = ()
        if format is not None:
            check_choice("format", format, FORMATS)
        files = _Files(_share(data, shard), schema, format)
        piles = TablePiles(schema, files.batches())
        if lack := files.lack(piles.rows, batch_size if drop_remainder else 1):
            # The other shards may have what this one lacks.
            if shard is None or shard[1] == 1:
                raise ValueError(lack)
            files.notes.append(lack)
        for note in files.notes:
            warnings.warn(note, stacklevel=2)
        self._piles = piles.dealt(seed) if shuffle else piles
        self.rows = piles.rows

    def map(self, function: Callable[[Any], Any]) -> Self:
        """A reader whose batches are `function` of these. The two share what was parsed."""
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, got {function!r:.200}.")
        mapped = copy.copy(self)
        mapped._functions = (*self._functions, function)
        return mapped

    def __call__(self, epoch: int = 0) -> Sequence[Any]:
        epoch = check_integer("epoch", epoch, 0)
        seed = () if self._seed is None else (self._seed, epoch)
        return _Full(self._piles, self._batch_size, self._finish, seed, self._drops)

    def _finish(self, batch: Any, position: int) -> Any:
        for function in self._functions:
            batch = function(batch)
        return batch


class _Full(Batches):
    """All but the last have the size that was asked for, so that a user's step compiles once."""

    def __init__(
        self, piles: Any, size: int, finish: Any, seed: Sequence[int], drops: bool
    ) -> None:
        super().__init__(piles, size, finish, seed)
        self._size = size
        self._count -= drops and piles.rows % size > 0

    def _start(self, position: int) -> int:
        return min(position * self._size, self._piles.rows)


def _share(data: Any, shard: tuple[int, int] | None) -> list[Any]:
    """Each file to read, or the table."""
    names = names_in(data)
    files = [data] if names is None else [f for name in names for f in files_of(os.fspath(name))]
    if not files:
        raise ValueError("The list of files is empty.")
    if shard is None:
        return files
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise TypeError(f"shard is (index, count), got {shard!r}.")
    count = check_integer("The shard's count", shard[1], 1)
    if count > len(files):
        raise ValueError(
            f"{count} shards need as many files, and there are {len(files)}. Split the data, or "
            'leave shard out and have each process read all of it, with feed="global".'
        )
    return files[check_integer("The shard's index", shard[0], 0, count - 1) :: count]


class _Files:
    def __init__(self, files: Sequence[Any], schema: pa.Schema, format: str | None) -> None:
        self._files, self._schema = files, schema
        self._expected = Expected(schema.names, format=format)
        self._absent, self._known = set(schema.names), dict[str, None]()
        self.notes: list[str] = []

    def batches(self) -> Iterator[pa.RecordBatch]:
        # One at a time, so that only one from a store takes up room here.
        for file in self._files:
            try:
                with opened(file, self._expected, self.notes.append) as (source,):
                    self._absent = {name for name in self._absent if name not in source}
                    self._known |= dict.fromkeys(source.columns)
                    yield from self._typed(source)
            except EmptyError as error:
                # Writers of shards leave those without records so.
                self.notes.append(str(error))
            except ColumnError as error:
                raise ValueError(error.advised("of columns")) from None
            except ValueError as error:
                if isinstance(file, str) and not (self._expected.format or format_of(file)):
                    hint = "It was read as CSV; if it is not, give its format."
                    raise ValueError(f"{error} {hint}") from None
                raise

    def lack(self, rows: int, least: int) -> str | None:
        """What is wrong with all of them together."""
        first = self._files[0]
        where = first if isinstance(first, str) else "the table"
        where += " and the files after it" * (len(self._files) > 1)
        if not rows:
            return f"There are no rows in {where}."
        if name := min(self._absent, default=None):
            return f"No record of {where} has {name!r}. {suggest(name, self._known)}"
        if rows < least:
            return f"drop_remainder leaves no batch of {least:,} from the {rows:,} rows in {where}."
        return None

    def _typed(self, source: Source) -> Iterator[pa.RecordBatch]:
        before = skipped = 0
        for arrays in source.arrays(self._schema.names):
            column = functools.partial(_column, source, arrays, before)
            batch = pa.record_batch(in_parallel(column, self._schema), schema=self._schema)
            is_blank = source.blank_rows(before, list(arrays.values()))
            before, skipped = before + len(batch), skipped + int(is_blank.sum())
            yield batch.filter(~is_blank) if is_blank.any() else batch
        if skipped:
            self.notes.append(f"{source.name}: skipped {skipped:,} empty rows.")


def _column(source: Source, arrays: Mapping[str, Any], before: int, field: pa.Field) -> pa.Array:
    try:
        return cast(arrays[field.name], field.type, source.has_lists)
    except CellError as error:
        where = f"{source.name}: column {field.name!r} in data row {before + error.position + 1:,}"
        raise ValueError(f"{where} {error}.") from None
