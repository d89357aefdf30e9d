"""What a retrain needs to know of the rows behind a model, besides its weights."""

import dataclasses
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pydantic
from numpy.typing import NDArray

from oarlock.embedding.stored import stored_name
from oarlock.fitting.ingest._drift import Drift
from oarlock.fitting.ingest._growth import NEW, Waiting
from oarlock.models.ranking._design import CROSSES, VIEWS
from oarlock.models.schema._schema import Encoded, Schema
from oarlock.models.schema._views import UNKNOWN
from oarlock.storage.checkpoints import Checkpoint

#: By table, a number for each of its rows.
Counts: TypeAlias = dict[str, NDArray[Any]]
#: By column and by kind of oddity, the share of the rows that usually have it.
Usual: TypeAlias = dict[str, dict[str, float]]

#: Each update keeps this share of the past's evidence, so that an old model can still move.
_KEPT_SHARE = 0.98
_NOTES = "notes"


@dataclass(frozen=True)
class Notes:
    #: The weight of all rows so far, in which the older ones count less.
    rows: float
    drift: Drift = field(default_factory=Drift)
    waiting: Waiting = field(default_factory=list)
    usual: Usual = field(default_factory=dict)


@dataclass(frozen=True)
class Evidence:
    #: The weight of the rows that have trained each row of the tables.
    counts: Counts
    notes: Notes

    def carried(self, sources: Mapping[str, NDArray[Any]], new_rows: float) -> "Evidence":
        """As it counts beside `new_rows`, in tables whose rows come from `sources`."""
        # A small file must not make the model forget more than it brings.
        share = max(_KEPT_SHARE, 1 - new_rows / self.notes.rows / 2)
        counts = {
            name: np.where(rows == NEW, 0, share * self.counts[name][rows]).astype(np.float32)
            for name, rows in sources.items()
        }
        return Evidence(counts, dataclasses.replace(self.notes, rows=share * self.notes.rows))

    def plus(self, counts: Counts, rows: float, **notes: Any) -> "Evidence":
        totals = {name: own + counts[name].astype(np.float32) for name, own in self.counts.items()}
        return Evidence(
            totals, dataclasses.replace(self.notes, rows=self.notes.rows + rows, **notes)
        )

    def to_bytes(self) -> bytes:
        notes = np.frombuffer(pydantic.TypeAdapter(Notes).dump_json(self.notes), np.uint8)
        arrays: dict[str, Any] = {name: own.astype(np.float32) for name, own in self.counts.items()}
        arrays[_NOTES] = notes
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return buffer.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "Evidence":
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as stored:
                arrays = dict(stored)
            notes = pydantic.TypeAdapter(Notes).validate_json(arrays.pop(_NOTES).tobytes())
        except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError) as error:
            raise ValueError(str(error)) from None
        return Evidence(arrays, notes)

    @staticmethod
    def estimated(schema: Schema, batch_size: int, checkpoint: Checkpoint) -> "Evidence":
        """For a run of format version 1 or 2, which has stored none.

        The Adagrad accumulator of a row's linear weight has grown with each row of data that had
        it, and all rows of a view or of a cross have had each row of data once between them.
        """
        progress = checkpoint.notes["progress"]
        rows = progress["step"] * batch_size / max(1, progress["epoch"])
        counts = {}
        for table, (starts, sizes) in _parts(schema).items():
            name = stored_name(table, "slots/accumulator")
            accumulators = checkpoint.read([name])[name][:, -1].astype(np.float64)
            grown = accumulators - accumulators.min() * (1 - 1e-6)
            counts[table] = np.zeros(len(grown), np.float32)
            for start, size in zip(starts, sizes, strict=False):
                own = grown[start : start + size]
                counts[table][start : start + size] = rows * own / own.sum()
        return Evidence(counts, Notes(rows))


class Counter:
    """Adds up the weight of the encoded rows that train each row of the tables."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._counts = {VIEWS: np.zeros(schema.first_rows[-1])}
        if schema.crosses:
            self._counts[CROSSES] = np.zeros(schema.first_cross_rows[-1])

    def add(self, encoded: Encoded, weights: NDArray[Any]) -> None:
        singles, weights = self._schema.singles, weights.astype(np.float64)
        for ids in encoded[VIEWS].T[:singles]:
            np.add.at(self._counts[VIEWS], ids, weights)
        # An item's gradient shrinks with its weight in the bag, and its evidence with the square.
        for ids, in_bag in zip(encoded[VIEWS].T[singles:], encoded["weights"].T, strict=True):
            np.add.at(self._counts[VIEWS], ids, weights * np.square(in_bag))
        for ids in encoded[CROSSES].T:
            np.add.at(self._counts[CROSSES], ids, weights)

    def result(self, drift: Drift) -> Counts:
        """A value that training hides teaches the unknown row instead of its own."""
        schema, hiding = self._schema, drift.hiding_rates(self._schema)
        crossed = [max(hiding[views], default=0) for views in schema.crossed_views]
        counts = {name: own.copy() for name, own in self._counts.items()}
        for table, (starts, sizes) in _parts(schema).items():
            rates = hiding if table == VIEWS else crossed
            for start, size, rate in zip(starts, sizes, rates, strict=False):
                own = counts[table][start : start + size]
                hidden = rate * own.sum()
                own *= 1 - rate
                own[UNKNOWN] += hidden
        return counts


def _parts(schema: Schema) -> dict[str, tuple[Any, list[int]]]:
    """By table, where each of its views or crosses starts, and how many rows each has."""
    parts = {VIEWS: (schema.first_rows, [view.rows for view in schema.views])}
    if schema.crosses:
        parts[CROSSES] = schema.first_cross_rows, [cross.rows for cross in schema.crosses]
    return parts
