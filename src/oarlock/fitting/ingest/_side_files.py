"""Reads the files that `--join` names, and works out which column joins each to the rows."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from oarlock._base import notices
from oarlock._base.options import option
from oarlock.data.cells import Cells
from oarlock.data.notations import UNDECIDED
from oarlock.data.scanning import read_chunks
from oarlock.data.sources import Source
from oarlock.data.spelling import folded_name
from oarlock.models.schema import SideTable


def read_side_tables(
    side_files: Sequence[Sequence[Source]], log: Sequence[Source], labels: Sequence[str]
) -> list[SideTable]:
    """Reads each side table, which may lie in several files, for a new model.

    A column whose name two of them have gets its key in front, as in "user.name".

    Raises:
        ValueError: If one does not share exactly one column with the log, or has a key twice.
    """
    keys = [_shared_column(parts[0], log, labels) for parts in side_files]
    for key, count in collections.Counter(keys).items():
        if count > 1:
            raise ValueError(
                f"{count} side files are joined on {key!r}. If they have the same columns, give "
                "them as one folder or pattern, and otherwise merge them."
            )
    tables = [_read(parts, key) for parts, key in zip(side_files, keys, strict=True)]
    counts = collections.Counter(folded_name(name) for table in tables for name in table.columns)

    def with_distinct_names(table: SideTable) -> SideTable:
        columns = {
            f"{table.key}.{name}" if counts[folded_name(name)] > 1 else name: values
            for name, values in table.columns.items()
        }
        return dataclasses.replace(table, columns=columns)

    return list(map(with_distinct_names, tables))


def update_side_tables(
    stored: Sequence[SideTable], side_files: Sequence[Sequence[Source]]
) -> list[SideTable]:
    """Brings a model's side tables up to date with the rows of newer files.

    Raises:
        ValueError: If a file is no newer version of any of them, or has a key twice.
    """
    tables = list(stored)
    for parts in side_files:
        number = _table_for(parts[0], stored)
        old = tables[number]
        newer = _read(parts, old.key)
        columns = {name: newer.columns[_spelling(name, old, parts[0])] for name in old.columns}
        tables[number] = old.updated(dataclasses.replace(newer, columns=columns))
    return tables


def _shared_column(side: Source, log: Sequence[Source], labels: Sequence[str]) -> str:
    """Returns the key as the log spells it."""
    shared = [name for name in side.columns if any(name in source for source in log)]
    if not shared:
        raise ValueError(
            f"{side.name} shares no column with the rows, so it cannot be joined. Give its ids' "
            f"column the name that it has there. It has {', '.join(map(repr, side.columns[:8]))}."
        )
    if len(shared) > 1:
        raise ValueError(
            f"{side.name} shares {', '.join(map(repr, shared))} with the rows, and is joined on "
            "one column. Rename or remove the others in it."
        )
    key = next(source for source in log if shared[0] in source).find(shared[0])
    if key in labels:
        raise ValueError(f"{side.name} would be joined on the label {key!r}, and give it away.")
    return key


def _table_for(side: Source, stored: Sequence[SideTable]) -> int:
    """Returns the position of the stored table that a file has the key and all the columns of."""
    with_key = [number for number, table in enumerate(stored) if table.key in side]
    if not with_key:
        raise ValueError(
            f"The model has no side table that {side.name} could update, and its weights fit no "
            f"other columns. Leave that file out, or train without {option('init_from')}."
        )

    def missing(number: int) -> int:
        table = stored[number]
        return sum(name.removeprefix(f"{table.key}.") not in side for name in table.columns)

    return min(with_key, key=missing)


def _spelling(name: str, table: SideTable, side: Source) -> str:
    return side.find(name if name in side else name.removeprefix(f"{table.key}."))


def _read(parts: Sequence[Source], key: str) -> SideTable:
    name = parts[0].name
    names = [column for column in parts[0].columns if folded_name(column) != folded_name(key)]
    if not names:
        raise ValueError(f"{name} has no column besides {key!r}, so there is nothing to join.")
    chunks = list(read_chunks(parts, [key, *names], dict.fromkeys([key, *names], UNDECIDED)))
    table = pa.table({x: pa.chunked_array(c[x].by_row() for c in chunks) for x in [key, *names]})
    if table[key].null_count:
        notices.inform(f"{name}: skipped {table[key].null_count:,} rows that have no {key!r}.")
        table = table.filter(table[key].is_valid())
    if not len(table):
        raise ValueError(f"{name} has no row with a {key!r}.")
    keys = Cells.from_arrow(table[key])
    is_repeated = keys.counts > 1
    if is_repeated.any():
        raise ValueError(
            f"{name} has the {key!r} {keys.example(is_repeated)[:40]!r} more than once, so it is "
            f"not clear which row to join ({is_repeated.sum():,} keys are repeated). Keep one row "
            "for each."
        )
    columns = {column: table[column].to_pylist() for column in names}
    return SideTable(Path(name).name, key, table[key].to_pylist(), columns)
