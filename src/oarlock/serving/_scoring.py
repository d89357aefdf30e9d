"""Applies a ready model to data, a chunk at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base import remote
from oarlock._base.checks import suggest
from oarlock.columns.arrow import fingerprints
from oarlock.data._cells import TEXT, Chunk
from oarlock.data._examples import labelled, rows_of
from oarlock.data._lists import as_text
from oarlock.data._weights import Weights
from oarlock.data.sources import Expected, Source, check_destination, opened, writing
from oarlock.fitting._run import RunFolder
from oarlock.models._heads import class_probabilities
from oarlock.models.auc import Auc
from oarlock.models.ranking._ready import ReadyModel
from oarlock.models.schema._labels import Binary, Classes
from oarlock.models.schema._surprises import Surprises
from oarlock.runtime.batching import LARGEST
from oarlock.serving import load
from oarlock.serving._measures import Measures, against_constant, with_negatives_scaled
from oarlock.storage.exports import DESCRIPTION

Note = Callable[[str], None]


def model_at(path: remote.Location, note: Note) -> ReadyModel:
    """Of a run or an export."""
    model = load(path) if DESCRIPTION in remote.names(path) else RunFolder(path).model(note)
    if not isinstance(model, ReadyModel):
        raise ValueError(f"{path} has a model of your own. Use oarlock.serving.load in Python.")
    return model


def evaluate(
    model: ReadyModel, data: Any, weight: str | None, group_by: str | None, note: Note
) -> dict[str, Any]:
    label, by_group, rows = model.schema.label, Auc(), 0
    # The stored constant is for the training rows as given, and predictions are for the full log.
    constant = with_negatives_scaled(model.schema.constant, 1 / model._design.negative_rate)
    measures = Measures(label, constant)
    if group_by and not isinstance(label, Binary):
        raise ValueError(f"--group-by gives an AUC, which is for two classes, not {label.task}.")
    with opened_for(model, data, note) as sources:
        for source in sources:
            for name in filter(None, [label.column, weight, group_by]):
                source.find(name)
        columns = [*model.schema.columns, *filter(None, [group_by])]
        for chunk, outputs in scored(
            model, labelled(sources, columns, label.column, weight, note), note
        ):
            labels, weights = label.encode(chunk[label.column]), Weights(weight).of(chunk)
            measures.update(outputs, labels, weights)
            rows += len(labels)
            if group_by:
                cells = chunk[group_by]
                groups = fingerprints(cells.array.fill_null(""))[cells.codes]
                by_group.add(
                    labels > 0, outputs[:, 0], weights * cells.is_present[cells.codes], groups
                )
    metrics = {"rows": rows, **measures.result()}
    if metrics.get("auc", 0) is None:
        raise ValueError(
            f"The label {label.column!r} has only one class in the rows to evaluate, and AUC "
            "needs both."
        )
    if group_by:
        metrics["group_auc"], metrics["groups"] = by_group.result()
        metrics["constant_group_auc"] = 0.5
    if worse := against_constant(metrics):
        note(worse)
    return metrics


def predict(model: ReadyModel, data: Any, out: str, keep: Sequence[str], note: Note) -> int:
    """Write a line for each row, in order. Returns how many."""
    check_destination(out)
    label = model.schema.label
    is_class, own = isinstance(label, Classes), {"prediction": pa.float64()}
    if isinstance(label, Classes):
        own["prediction"] = (
            TEXT if isinstance(model.classes[0], str) else pa.array(model.classes).type
        )
        own |= {f"probability_{name}": pa.float64() for name in label.names}
    with opened_for(model, data, note) as sources:
        keep = list(dict.fromkeys(map(sources[0].find, keep)))
        if taken := [name for name in keep if name.casefold() in map(str.casefold, own)]:
            raise ValueError(f"The output has a column {taken[0]!r} of its own. Rename yours.")
        if any(_is_same(out, source) for source in sources):
            raise ValueError(f"--out would overwrite the input {out}. Choose another name.")
        schema, rows = pa.schema(dict.fromkeys(keep, TEXT) | own), 0
        chunks = (chunk for *_, chunk in rows_of(sources, model.schema.columns, keep))
        with writing(out, schema) as write:
            for chunk, outputs in scored(model, chunks, note):
                columns = [as_text(chunk[f"={name}"]).by_row() for name in keep]
                columns.append(model._predictions(outputs))
                columns += list(class_probabilities(outputs).T) if is_class else []
                write(pa.table(columns, schema=schema))
                rows += len(outputs)
    return rows


@contextlib.contextmanager
def opened_for(model: ReadyModel, data: Any, note: Note) -> Iterator[list[Source]]:
    schema = model.schema
    with opened(data, Expected(schema.columns, schema.label.column, schema.unnamed), note) as found:
        for source in (source for source in found if source.is_sparse):
            for name in (name for name in schema.columns if name not in source):
                note(f"No record of {source.name} has {name!r}. {suggest(name, source.columns)}")
        yield found


def scored(
    model: ReadyModel, chunks: Iterable[Chunk], note: Note
) -> Iterator[tuple[Chunk, NDArray[Any]]]:
    surprises = Surprises(model.schema)
    for chunk in chunks:
        encoded = model.schema.encode(chunk)
        surprises.add(chunk, encoded)
        # One batch shape, so that a row's score does not depend on the file that it is in.
        yield chunk, model._outputs(encoded, LARGEST)
    for text in surprises.notes():
        note(text)


def _is_same(out: str, source: Source) -> bool:
    # Unlike the system, `resolve` also follows a path through a folder that is not there yet.
    path = Path(out).resolve()
    return out == source.name or bool(source.path and path.exists() and source.path.samefile(path))
