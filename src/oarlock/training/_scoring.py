"""Applies a run's model to files."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data._examples import read_labelled, read_rows
from oarlock.data._files import check_destination, open_files, write_table
from oarlock.data._labels import Label
from oarlock.data._schema import Schema
from oarlock.training._metrics import probabilities, summarize
from oarlock.training._run import RunFolder

Note = Callable[[str], None]


def evaluate(run: Path, data: Sequence[Path], note: Note) -> dict[str, float]:
    files = open_files(data)
    schema, ranker, parameters = RunFolder(run).load_model()
    table = read_labelled(files, schema.columns, schema.label.column, note)
    labels = both_classes(schema.label, table)
    return summarize(labels, ranker.logits(parameters, _encode(schema, table, note)))


def predict(run: Path, data: Sequence[Path], out: Path, note: Note) -> int:
    """Write one probability for each row, in order. Returns how many."""
    files = open_files(data)
    check_destination(out)
    if out.exists() and any(out.samefile(path) for path in data):
        raise ValueError(f"--out would overwrite the input {out}. Choose another name.")
    schema, ranker, parameters = RunFolder(run).load_model()
    table = read_rows(files, schema.columns)
    logits = ranker.logits(parameters, _encode(schema, table, note))
    write_table(pa.table({"prediction": probabilities(logits)}), out)
    return len(table)


def both_classes(label: Label, table: pa.Table) -> NDArray[np.bool_]:
    """The encoded labels of rows that a metric is to be computed on."""
    values = table[label.column]
    if len(spellings := values.unique()) > 1:
        labels = label.encode(values)
        if labels.any() and not labels.all():
            return labels
    raise ValueError(
        f"The label {label.column!r} has only one class in the rows to evaluate "
        f"({spellings[0].as_py()!r}), and AUC needs both."
    )


def _encode(schema: Schema, table: pa.Table, note: Note) -> NDArray[np.int32]:
    ids = schema.encode(table)
    for surprise in schema.surprises(table, ids):
        note(surprise)
    return ids
