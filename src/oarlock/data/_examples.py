"""Labelled rows from several files, and their split into training and validation."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.data._files import DataFile


def read_rows(files: Sequence[DataFile], columns: Sequence[str]) -> pa.Table:
    return _joined(files, [file.read(columns) for file in files])


def read_labelled(
    files: Sequence[DataFile], columns: Sequence[str], label: str, note: Callable[[str], None]
) -> pa.Table:
    """Like `read_rows`, less the rows of empty cells that spreadsheets leave behind."""
    tables = []
    for file in files:
        table = file.read([label, *columns])
        unlabelled = np.flatnonzero(pc.is_null(table[label]).to_numpy())
        has_values = np.zeros(len(unlabelled), bool)
        for column in table.take(unlabelled).columns:
            has_values |= pc.is_valid(column).to_numpy()
        if has_values.any():
            raise ValueError(
                f"{file.path}: the label {label!r} is missing in {has_values.sum():,} of "
                f"{len(table):,} rows, first in data row {unlabelled[has_values][0] + 1}. "
                "Fill it in or remove those rows."
            )
        if len(unlabelled):
            note(f"{file.path}: skipped {len(unlabelled):,} empty rows.")
            table = table.filter(pc.is_valid(table[label]))
        tables.append(table)
    return _joined(files, tables)


def hold_out(labels: NDArray[np.bool_], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Marks a random `fraction` of each class, and at least one row of it, for validation."""
    rng = np.random.default_rng(seed)
    held = np.zeros(len(labels), bool)
    for members in (np.flatnonzero(labels), np.flatnonzero(~labels)):
        if len(members) < 2:
            raise ValueError(
                "One of the label's classes has a single row, so none can be held out for "
                "validation. Add rows, or pass --eval."
            )
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        held[rng.choice(members, count, replace=False)] = True
    return held


def _joined(files: Sequence[DataFile], tables: Sequence[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    if not len(table):
        raise ValueError(f"{files[0].path} is empty: it has a header but no rows.")
    return table
