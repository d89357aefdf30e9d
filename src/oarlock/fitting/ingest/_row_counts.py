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
        weights = weights.astype(np.float64)
        num_single = self._schema.num_single
        id_columns = encoded[CATEGORICAL].T
        for ids in id_columns[:num_single]:
            np.add.at(self._counts[CATEGORICAL], ids, weights)
        # An item's gradient shrinks with its weight in its list, and its evidence with the square.
        for ids, item_weights in zip(id_columns[num_single:], encoded[ITEM_WEIGHTS].T, strict=True):
            np.add.at(self._counts[CATEGORICAL], ids, weights * np.square(item_weights))
        for ids in encoded[CROSSES].T:
            np.add.at(self._counts[CROSSES], ids, weights)

    def result(self, drift: Drift) -> RowCounts:
        """Returns the counts, given that a value which training hides trains the unknown row."""
        schema = self._schema
        feature_rates = drift.hiding_rates(schema)
        hiding_rates = {
            CATEGORICAL: feature_rates.tolist(),
            CROSSES: [
                max(feature_rates[numbers], default=0) for numbers in schema.cross_dependencies
            ],
        }
        result: RowCounts = {table: counts.copy() for table, counts in self._counts.items()}
        for table, table_counts in result.items():
            # List features come last, and are never hidden.
            for rows, rate in zip(schema.row_ranges(table), hiding_rates[table], strict=False):
                counts = table_counts[rows]
                hidden = rate * counts.sum()
                counts *= 1 - rate
                counts[UNKNOWN_ID] += hidden
        return result
