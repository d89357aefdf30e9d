"""Counts how much data trains each row of a model's tables. A retrain takes its prior from that."""

from typing import TypeAlias

import numpy as np

from oarlock.data.cells import Floats
from oarlock.fitting.ingest._drift import Drift
from oarlock.models.schema import CATEGORICAL, CROSSES, ITEM_WEIGHTS, UNKNOWN_ID, Encoded, Schema

#: By table, for each of its rows, the total weight of the rows of data that have trained it.
RowCounts: TypeAlias = dict[str, Floats]


class RowCounter:
    """Accumulates `RowCounts` over encoded rows."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._counts = {table: np.zeros(size) for table, size in schema.table_sizes.items()}

    def add(self, encoded: Encoded, weights: Floats) -> None:
        schema = self._schema
        weights = weights.astype(np.float64)
        tables = np.repeat(schema.table_names, schema.id_widths).tolist()
        for column, (table, ids) in enumerate(zip(tables, encoded[CATEGORICAL].T, strict=True)):
            shares = weights
            if column >= schema.num_single:
                # An item's gradient shrinks with its weight, and its evidence with the square.
                shares = weights * np.square(encoded[ITEM_WEIGHTS][:, column - schema.num_single])
            np.add.at(self._counts[table], ids, shares)
        for ids in encoded[CROSSES].T:
            np.add.at(self._counts[CROSSES], ids, weights)

    def result(self, drift: Drift) -> RowCounts:
        """Returns the counts, given that a value which training hides trains the unknown row."""
        schema = self._schema
        result: RowCounts = {table: counts.copy() for table, counts in self._counts.items()}
        rates = drift.hiding_rates(schema)
        # List features come last, and are never hidden.
        for table, rate in zip(schema.table_names, rates, strict=False):
            _move_to_unknown(result[table], rate)
        for rows, numbers in zip(schema.cross_rows, schema.cross_dependencies, strict=True):
            _move_to_unknown(result[CROSSES][rows], max(rates[numbers], default=0))
        return result


def _move_to_unknown(counts: Floats, share: float) -> None:
    hidden = share * counts.sum()
    counts *= 1 - share
    counts[UNKNOWN_ID] += hidden
