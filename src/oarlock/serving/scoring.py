"""Applies a ready model to data of any size, a chunk at a time, for `evaluate` and `predict`."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from oarlock._base import notices
from oarlock._base.checks import suggest
from oarlock.columns.arrow import fingerprints
from oarlock.data.cells import TEXT, Chunk, Floats
from oarlock.data.lists import unescaped
from oarlock.data.scanning import read_chunks, read_labelled_chunks
from oarlock.data.sources import (
    Data,
    ReadHints,
    Source,
    check_destination,
    open_sources,
    open_writer,
    verbatim_key,
)
from oarlock.data.threads import read_ahead
from oarlock.data.weights import RowWeights
from oarlock.models.auc import StreamingAuc
from oarlock.models.evaluation import (
    CONSTANT_PREFIX,
    Evaluator,
    with_negatives_scaled,
    worse_than_constant,
)
from oarlock.models.heads import BinaryHead
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.schema import Encoded, ValueAudit
from oarlock.runtime.batching import LARGEST


def evaluate(
    model: ReadyModel, data: Data, weight: str | None = None, group_by: str | None = None
) -> dict[str, float | None]:
    """Measures a model on labelled rows, beside a constant.

    Args:
        model: The model to measure.
        data: Files, or a table in memory.
        weight: The column of the rows' weights.
        group_by: A column within whose groups to give the mean AUC too.

    Returns:
        What `oarlock evaluate --json` prints.
    """
    head = model.schema.head
    if group_by and not isinstance(head, BinaryHead):
        raise ValueError("group_by gives an AUC, which needs one label of two classes.")
    # The stored constant is for the training rows as given, and predictions are for the full log.
    constant = with_negatives_scaled(model.schema.constant, 1 / model.architecture.negative_rate)
    evaluator = Evaluator(head, constant)
    group_auc = StreamingAuc()
    rows = 0
    with _open_for(model, data) as sources:
        for source in sources:
            # A sparse source would otherwise read a misspelled name as a column of gaps.
            for name in filter(None, [*head.columns, weight, group_by]):
                source.find(name)
        columns = [*model.schema.request_columns, *filter(None, [group_by])]
        chunks = read_labelled_chunks(
            sources, columns, model.schema.notations, head.columns, weight
        )
        for chunk, outputs in _score_chunks(model, chunks):
            labels = head.encode_rows(chunk)
            weights = RowWeights(weight).read(chunk)
            evaluator.update(outputs, labels, weights)
            rows += len(labels)
            if group_by:
                cells = chunk[group_by]
                groups = fingerprints(cells.array.fill_null(""))[cells.codes]
                grouped_weights = np.where(cells.filled_rows(), weights, 0)
                group_auc.add(labels > 0, outputs[:, 0], grouped_weights, groups)

    figures = {"rows": rows, **evaluator.result()}
    if "auc" in figures and figures["auc"] is None:
        raise ValueError(
            f"The label {head.columns[0]!r} has only one class in the rows to evaluate, and AUC "
            "needs both."
        )
    if group_by:
        figures["group_auc"], figures["groups"] = group_auc.result()
        figures[CONSTANT_PREFIX + "group_auc"] = 0.5
    for warning in worse_than_constant(head, figures):
        notices.warn(warning)
    return figures


def write_predictions(model: ReadyModel, data: Data, out: str, keep: Sequence[str] = ()) -> int:
    """Writes a prediction for each row, in order, and returns how many there were.

    Args:
        model: The model that predicts.
        data: Files, or a table in memory.
        out: The CSV, TSV or Parquet file to write.
        keep: Columns to copy from the input, as they are written there.
    """
    check_destination(out)
    head = model.schema.head
    output_types = head.output_types()
    with _open_for(model, data) as sources:
        keep = list(dict.fromkeys(map(sources[0].find, keep)))
        for name in keep:
            if name.casefold() in map(str.casefold, output_types):
                raise ValueError(f"The output has a column {name!r} of its own. Rename yours.")
        check_is_no_input(out, sources)

        file_schema = pa.schema(dict.fromkeys(keep, TEXT) | output_types)
        chunks = read_chunks(
            sources, model.schema.request_columns, model.schema.notations, verbatim=keep
        )
        rows = 0
        with open_writer(out, file_schema) as write:
            for chunk, outputs in _score_chunks(model, chunks):
                kept = [unescaped(chunk[verbatim_key(name)]).by_row() for name in keep]
                write(pa.table([*kept, *head.output_columns(outputs)], schema=file_schema))
                rows += len(outputs)
    return rows


def check_is_no_input(out: str, sources: Iterable[Source]) -> None:
    """Refuses a command's output file if the command also reads it."""
    # Unlike the system, `resolve` also follows a path through a folder that is not there yet.
    if any(out == source.name or source.is_file(Path(out).resolve()) for source in sources):
        raise ValueError(f"--out would overwrite the input {out}. Choose another name.")


def compute_outputs(model: ReadyModel, data: Data) -> Floats:
    """Returns the model's outputs for all rows of `data`, of shape [rows, outputs]."""
    return np.concatenate([outputs for _, outputs in _score_chunks(model, read(model, data))])


def read(model: ReadyModel, data: Data) -> Iterator[Chunk]:
    """Yields the columns that the model reads, a chunk of rows at a time."""
    with _open_for(model, data) as sources:
        yield from read_chunks(sources, model.schema.request_columns, model.schema.notations)


@contextlib.contextmanager
def _open_for(model: ReadyModel, data: Data) -> Iterator[list[Source]]:
    """Opens data that should have the model's columns."""
    schema = model.schema
    hints = ReadHints(schema.request_columns, schema.head.columns, schema.headerless_columns)
    with open_sources(data, hints) as sources:
        for source in sources:
            for name in schema.request_columns:
                if source.is_sparse and name not in source:
                    advice = suggest(name, source.columns)
                    notices.inform(f"No record of {source.name} has {name!r}. {advice}")
        yield sources


def _score_chunks(model: ReadyModel, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, Floats]]:
    """Yields each chunk with its outputs, and at the end reports the values that were unusable."""
    audit = ValueAudit(model.schema)

    def encoded_chunks() -> Generator[tuple[Chunk, Encoded], None, None]:
        for chunk in map(model.schema.joined, chunks):
            encoded = model.schema.encode(chunk)
            audit.add(chunk, encoded)
            yield chunk, encoded

    for chunk, encoded in read_ahead(encoded_chunks()):
        # With one batch shape, a row's score does not depend on the file that it is in.
        yield chunk, model.outputs(encoded, min_batch_size=LARGEST)
    audit.report()
