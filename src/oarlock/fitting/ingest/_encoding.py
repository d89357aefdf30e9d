"""Encodes a job's rows once, into a shuffle store for training and another for validation."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oarlock._base.types import JsonObject
from oarlock.data.cells import Chunk, Floats, select_rows
from oarlock.data.record_store import RecordStore
from oarlock.data.scratch import ScratchFile
from oarlock.fitting.ingest._dividing import divided
from oarlock.fitting.ingest._row_counts import RowCounter
from oarlock.fitting.ingest.splits import TRAIN_ONLY, VALIDATE_ONLY, Folds
from oarlock.models.evaluation import LabelTotals
from oarlock.models.schema import CategoricalFeature, Encoded, Schema, ValueAudit

#: The fields that a stored record has besides those of `Schema.encode`.
LABEL = "label"
WEIGHT = "weight"
FOLD = "fold"


class LabelledChunk(NamedTuple):
    """Some rows that include their label, and what has been decided of each."""

    cells: Chunk
    folds: Folds
    weights: Floats
    #: A factor on the weights that holds in training alone.
    recency: Floats | float = 1.0


class Examples:
    """The encoded rows of one stage of a run. A row that one member holds out is in both stores.

    Args:
        schema: Has encoded the rows.
        file: Where to keep them.
        max_training_rows: A bound on the rows to train on.
        max_validation_rows: A bound on the rows to validate on.
        seed: Seeds the shuffle of the training rows.

    Attributes:
        file: Has the rows of both stores.
        training: The rows that some member trains on.
        validation: The rows that some member is validated on, in their order.
        training_labels: The totals of the training rows' labels.
        train_only_labels: Those of the training rows that no member is validated on.
        validation_labels: Those of the validation rows.
        row_counter: Has counted the training rows.
        audit: Has looked at the values of all rows.
    """

    def __init__(
        self,
        schema: Schema,
        file: ScratchFile,
        max_training_rows: int,
        max_validation_rows: int,
        seed: int,
    ) -> None:
        self._schema = schema
        self.file = file
        self.training = RecordStore(file, max_training_rows, seed)
        self.validation = RecordStore(file, max_validation_rows, seed=None)
        self.training_labels = LabelTotals(schema.head)
        self.train_only_labels = LabelTotals(schema.head)
        self.validation_labels = LabelTotals(schema.head)
        self.row_counter = RowCounter(schema)
        self.audit = ValueAudit(schema, is_training=True)

    @staticmethod
    def from_json(stored: JsonObject, schema: Schema, file: ScratchFile) -> "Examples":
        """Opens the rows in a copy of the file. The counter and the audit have seen none."""
        examples = Examples(schema, file, max_training_rows=0, max_validation_rows=0, seed=0)
        examples.training.restore(stored["training"])
        examples.validation.restore(stored["validation"])
        for totals, (weight, sums) in zip(examples._label_totals, stored["labels"], strict=True):
            totals.weight = weight
            totals.sums = np.array(sums)
        return examples

    def to_json(self) -> JsonObject:
        return {
            "training": self.training.to_json(),
            "validation": self.validation.to_json(),
            "labels": [[totals.weight, totals.sums.tolist()] for totals in self._label_totals],
        }

    @property
    def _label_totals(self) -> list[LabelTotals]:
        return [self.training_labels, self.train_only_labels, self.validation_labels]

    @property
    def overlap(self) -> bool:
        """Whether the validation rows are training rows too, for the other members."""
        return self.train_only_labels.weight < self.training_labels.weight

    def add_all(
        self,
        chunks: Iterable[LabelledChunk],
        adjust_validation: Callable[[Chunk, Encoded], None] | None = None,
    ) -> None:
        """Encodes the rows, and stores each for training, for validation or for both.

        All processes call this together. Each looks up the values of some features, and stores
        all rows.

        Args:
            chunks: The rows.
            adjust_validation: Changes encoded validation rows in place, given their cells.
        """
        # One chunk is written while the next is encoded.
        writing: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer:
            for chunk in chunks:
                encoded = self._encode(chunk)
                if writing is not None:
                    writing.result()
                writing = writer.submit(self._add, chunk, encoded, adjust_validation)
            if writing is not None:
                writing.result()

    def _encode(self, chunk: LabelledChunk) -> Encoded:
        def look_up(feature: CategoricalFeature) -> pa.Array:
            return pa.array(feature.ids_of(feature.keys(chunk.cells[feature.column])))

        # An id for each row would cost more to send than to gather, so only each value's is sent.
        features = self._schema.lookup_features
        found = divided(look_up, list(features.values()))
        value_ids = {number: ids.to_numpy() for number, ids in zip(features, found, strict=True)}
        return self._schema.encode(chunk.cells, chunk.folds != VALIDATE_ONLY, value_ids)

    def _add(
        self,
        chunk: LabelledChunk,
        encoded: Encoded,
        adjust_validation: Callable[[Chunk, Encoded], None] | None,
    ) -> None:
        cells, folds, weights, recency = chunk
        head = self._schema.head
        self.audit.add(cells, encoded)
        labels = head.encode_rows(cells)
        encoded |= {LABEL: labels, WEIGHT: weights.astype(np.float32), FOLD: folds.astype(np.int32)}
        is_trained = folds != VALIDATE_ONLY
        is_validated = folds != TRAIN_ONLY

        if is_trained.any():
            training_weights = np.where(is_trained, weights * recency, 0)
            self.training.add(encoded | {WEIGHT: training_weights.astype(np.float32)}, is_trained)
            self.row_counter.add(encoded, training_weights)
            self.training_labels.add(labels, np.where(is_trained, weights, 0))
            self.train_only_labels.add(labels, np.where(is_validated, 0, weights))
        if is_validated.any():
            validated = {name: values[is_validated] for name, values in encoded.items()}
            if adjust_validation is not None:
                adjust_validation(select_rows(cells, is_validated), validated)
            self.validation.add(validated, np.ones(is_validated.sum(), bool))
            self.validation_labels.add(labels, np.where(is_validated, weights, 0))
