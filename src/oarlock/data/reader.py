"""`oarlock.Reader`, which turns files into batches for a model of the user's own."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from oarlock._base.checks import check_choice, check_integer, suggest
from oarlock.data._arrow_store import ArrowStore
from oarlock.data._casts import CellError, arrow_schema, cast
from oarlock.data.scanning import Stretch, join_small, locate
from oarlock.data.shuffling import Batches, Boundaries
from oarlock.data.sources import (
    FORMATS,
    ColumnError,
    Data,
    DataFile,
    EmptyFileError,
    ReadHints,
    Source,
    expand,
    format_of,
    open_source,
)
from oarlock.data.threads import in_parallel

#: A column that marks the rows without any cell. No table has a column without a name.
_IS_BLANK = ""


class Reader:
    """Reads files that may be larger than memory. Call it with an epoch for that epoch's batches.

    A batch is an Arrow table, and follows from the columns' data, the seed, the epoch and its
    position alone. So `Trainer.train` takes a reader as its data, and resumes without reading up
    to its place. The files are parsed once, by the constructor, into the temporary folder.

    Args:
        data: A file, a folder or a pattern, or a list of them; or a table in memory, or
            anything with Arrow's C stream. Files are CSV, TSV, JSON Lines, Parquet or TFRecord, on
            a disk or in s3:// or gs://.
        columns: The type of each column to read: `int`, `float`, `bool`, `str` or `bytes`, or a
            list of one, such as `list[str]`. They come as int64, float32 and so on.
        batch_size: The number of rows in each batch but the last.
        shuffle: Whether each epoch has all rows in a new order. Otherwise they keep the files'.
        seed: Seeds the shuffle.
        drop_remainder: Whether to leave out a last batch that is short.
        shard: `(index, count)`, to read only every count-th file, from that index on.
        format: "csv", "tsv", "json", "parquet" or "tfrecord", for files whose names do not say.

    Attributes:
        rows: How many rows were read.

    Raises:
        TypeError: If `columns` names a type that is not among those above.
        ValueError: If a file is damaged or lacks a column, if a cell does not fit its column's
            type, or if there are no rows. The message names the file and the row.

    Example:
        >>> import pathlib
        >>> import oarlock as ol
        >>> _ = pathlib.Path("clicks.csv").write_text("item,tags\\n7,new|red\\n8,\\n9,red\\n")
        >>> reader = ol.Reader("clicks.csv", {"item": int, "tags": list[str]}, 2, shuffle=False)
        >>> [batch.to_pydict() for batch in reader(epoch=0)]
        [{'item': [7, 8], 'tags': [['new', 'red'], []]}, {'item': [9], 'tags': [['red']]}]
    """

    def __init__(
        self,
        data: Data,
        columns: Mapping[str, object],
        batch_size: int,
        *,
        shuffle: bool,
        seed: int = 0,
        drop_remainder: bool = False,
        shard: tuple[int, int] | None = None,
        format: str | None = None,
    ) -> None:
        schema = arrow_schema(columns)
        seed = check_integer("seed", seed, 0, 2**64 - 1)
        batch_size = check_integer("batch_size", batch_size, 1)
        if format is not None:
            check_choice("format", format, FORMATS)

        parser = _Parser(_files_of_shard(data, shard), schema, format)
        store = ArrowStore(schema, parser.batches())
        problem = parser.overall_problem(store.rows, batch_size if drop_remainder else 1)
        if problem is not None:
            if shard is None or shard[1] == 1:
                raise ValueError(problem)
            # The other shards may have what this one lacks.
            parser.remarks.append(problem)
        for remark in parser.remarks:
            warnings.warn(remark, stacklevel=2)

        self.rows = store.rows
        self._store = store.repartitioned(seed) if shuffle else store
        self._seed = seed if shuffle else None
        self._boundaries = Boundaries.fixed(store.rows, batch_size, drop_remainder)
        self._functions: tuple[Callable[[Any], object], ...] = ()

    def map(self, function: Callable[[Any], object]) -> Self:
        """Returns a reader whose batches are `function` of this one's.

        The two readers share what was parsed, and this one is not changed.

        Args:
            function: Takes a batch. It is called each time that a batch is asked for.

        Raises:
            TypeError: If `function` cannot be called.

        Example:
            >>> import oarlock as ol
            >>> reader = ol.Reader({"price": [1.5, 2, 4]}, {"price": float}, 3, shuffle=False)
            >>> reader.map(lambda table: table["price"].to_numpy())()[0]
            array([1.5, 2. , 4. ], dtype=float32)
        """
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, got {function!r:.200}.")
        mapped = copy.copy(self)
        mapped._functions = (*self._functions, function)
        return mapped

    def __call__(self, epoch: int = 0) -> Sequence[Any]:
        """Returns the batches of an epoch, as a sequence that reads each one when it is asked for.

        Args:
            epoch: The number of the epoch, from 0. With `shuffle`, it decides the order.

        Raises:
            ValueError: If `epoch` is negative.
        """
        epoch = check_integer("epoch", epoch, 0)
        seed = () if self._seed is None else (self._seed, epoch)
        return Batches(self._store, self._boundaries, self._finish_batch, seed)

    def _finish_batch(self, rows: pa.RecordBatch, position: int) -> object:
        batch = pa.Table.from_batches([rows])
        for function in self._functions:
            batch = function(batch)
        return batch


def _files_of_shard(data: Data, shard: tuple[int, int] | None) -> list[Data]:
    """Returns each file to read, or else the one table."""
    files = list(expand(data))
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
    index = check_integer("The shard's index", shard[0], 0, count - 1)
    return files[index::count]


class _Parser:
    """Parses files into batches of the declared types.

    Attributes:
        remarks: What the user should be warned of, once `batches` has been read to its end.
    """

    def __init__(self, files: Sequence[Data], schema: pa.Schema, format: str | None) -> None:
        self._files = files
        self._schema = schema
        self._hints = ReadHints(schema.names, format=format)
        self._absent_columns = set(schema.names)
        self._seen_columns: dict[str, None] = {}
        self.remarks: list[str] = []

    def batches(self) -> Iterator[pa.RecordBatch]:
        for stretch in join_small(self._stretches()):
            convert = functools.partial(_convert_column, stretch)
            batch = pa.record_batch(in_parallel(convert, self._schema), schema=self._schema)
            has_blank_rows = _IS_BLANK in stretch.table.column_names
            yield batch.filter(~stretch.table[_IS_BLANK].to_numpy()) if has_blank_rows else batch

    def _stretches(self) -> Iterator[Stretch]:
        # Files are opened one at a time, so that only one copy from an object store is on disk.
        for file in self._files:
            try:
                with open_source(file, self._hints) as source:
                    self.remarks += source.remarks
                    self._absent_columns = {n for n in self._absent_columns if n not in source}
                    self._seen_columns |= dict.fromkeys(source.columns)
                    yield from self._stretches_of(source)
            except EmptyFileError as error:
                # Programs that write shards leave an empty file for a shard without records.
                self.remarks.append(str(error))
            except ColumnError as error:
                raise ValueError(error.with_advice("of columns")) from None
            except ValueError as error:
                if isinstance(file, DataFile) and not (self._hints.format or format_of(file.name)):
                    hint = "If it was taken for another kind of file, give its format."
                    raise ValueError(f"{error} {hint}") from None
                raise

    def overall_problem(self, rows: int, min_rows: int) -> str | None:
        """Says what is wrong with all files together, given how many `rows` they had."""
        first = self._files[0]
        where = first.name if isinstance(first, DataFile) else "the table"
        if len(self._files) > 1:
            where += " and the files after it"
        if not rows:
            return f"There are no rows in {where}."
        if self._absent_columns:
            name = min(self._absent_columns)
            return f"No record of {where} has {name!r}. {suggest(name, self._seen_columns)}"
        if rows < min_rows:
            return (
                f"drop_remainder leaves no batch of {min_rows:,} from the {rows:,} rows in {where}."
            )
        return None

    def _stretches_of(self, source: Source) -> Iterator[Stretch]:
        first_row = 0
        skipped = 0
        for table in source.stored_tables(self._schema.names):
            is_blank = source.blank_rows(first_row, table)
            if is_blank is not None:
                # They are dropped last, so that an error has the right row's number.
                table = table.append_column(_IS_BLANK, pa.array(is_blank))
                skipped += int(is_blank.sum())
            yield Stretch.of(source, first_row, table)
            first_row += len(table)
        if skipped:
            self.remarks.append(f"{source.name}: skipped {skipped:,} empty rows.")


def _convert_column(stretch: Stretch, field: pa.Field) -> pa.Array:
    try:
        return cast(stretch.table[field.name], field.type, stretch.has_lists)
    except CellError as error:
        source, row = locate(stretch.origins, error.position)
        raise ValueError(
            f"{source.name}: column {field.name!r} in data row {row:,} {error}."
        ) from None
