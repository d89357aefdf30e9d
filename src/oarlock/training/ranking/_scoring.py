"""Applies the model of a run or an export to files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data._examples import read_labelled, read_rows
from oarlock.data._files import check_destination, open_files, write_table
from oarlock.data._labels import Label
from oarlock.models._heads import probabilities
from oarlock.serving import load
from oarlock.serving._batching import LARGEST
from oarlock.serving._format import DESCRIPTION, check_unused
from oarlock.serving._ready import ReadyModel
from oarlock.training._metrics import BinaryMetrics
from oarlock.training.ranking._run import RunFolder

Note = Callable[[str], None]


def evaluate(run: Path, data: Sequence[Path], note: Note) -> dict[str, Any]:
    files, model = open_files(data), _model(run, note)
    table = read_labelled(files, model.schema.columns, model.schema.label.column, note)
    labels, metrics = both_classes(model.schema.label, table), BinaryMetrics()
    metrics.update(_logits(model, table, note), labels)
    return {"rows": len(labels), **metrics.result()}


def predict(run: Path, data: Sequence[Path], out: Path, note: Note) -> int:
    """Write one probability for each row, in order. Returns how many."""
    files = open_files(data)
    check_destination(out)
    if out.exists() and any(out.samefile(path) for path in data):
        raise ValueError(f"--out would overwrite the input {out}. Choose another name.")
    model = _model(run, note)
    table = read_rows(files, model.schema.columns)
    write_table(pa.table({"prediction": probabilities(_logits(model, table, note))}), out)
    return len(table)


def export(run: Path, out: Path, int8: bool, note: Note) -> None:
    check_unused(out)
    _model(run, note)._export(out, int8)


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


def _model(path: Path, note: Note) -> ReadyModel:
    model = load(path) if (path / DESCRIPTION).exists() else RunFolder(path).model(note)
    if not isinstance(model, ReadyModel):
        raise ValueError(f"{path} has a model of your own. Use oarlock.serving.load in Python.")
    return model


def _logits(model: ReadyModel, table: pa.Table, note: Note) -> NDArray[np.float32]:
    ids = model.schema.encode(table)
    for surprise in model.schema.surprises(table, ids):
        note(surprise)
    # One batch shape, so that a row's score does not depend on the file that it is in.
    return model._logits(ids, LARGEST)
