"""Counts the values of categorical features in the training rows, on disk if they are many."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from oarlock.data.cells import TEXT, Cells, Chunk, Floats, Integers, contiguous
from oarlock.fitting.ingest._dividing import divided
from oarlock.models.schema import CategoricalFeature

_PARTIAL_COUNTS = pa.schema({"value": TEXT, "count": pa.int64()})
#: No more columns than this are counted at once, since they share the database's memory.
_COLUMNS_AT_ONCE = 2
_TOTALS = "SELECT value, sum(count)::BIGINT AS total FROM parts GROUP BY value"


class Vocabulary(NamedTuple):
    """Distinct values in sorted order, with how often each occurs."""

    values: pa.Array
    counts: Integers


@dataclass(frozen=True)
class TrainingColumns:
    """The rows that a schema is fitted to, a column at a time.

    All processes call its methods together, and each counts some of the features.

    Attributes:
        read: Yields a column of the rows that are trained on, in chunks with their weights.
        rows: How many such rows there are.
        sample: Some of all rows. A column's use and range need no labels, so they are also taken
            from the held-out rows, which the kept model has to learn from too.
        sample_weights: The weights of the sample's rows.
        connection: The database that counts.
        min_count: How often a value must occur to get a row.
        max_values: The limit on the size of a vocabulary.
    """

    read: Callable[[str], Iterable[tuple[Cells, Floats]]]
    rows: int
    sample: Chunk
    sample_weights: Floats
    connection: DuckDBPyConnection
    min_count: int
    max_values: int

    def fit_vocabularies(
        self, features: Sequence[CategoricalFeature]
    ) -> list[tuple[CategoricalFeature, Integers]]:
        """Returns each feature with its values, and their counts. Too many values are hashed.

        Values seen fewer than `min_count` times map to the unknown row, so that row is trained
        before new values reach it.
        """
        query = f"{_TOTALS} HAVING total >= $min_count LIMIT $limit"

        def count(feature: CategoricalFeature) -> pa.Table:
            return self._count(feature, query, min_count=self.min_count, limit=self.max_values + 1)

        fitted = []
        for feature, (values, counts) in zip(features, _vocabularies(count, features), strict=True):
            if len(values) > self.max_values:
                hashed = dataclasses.replace(feature, buckets=2 * self.max_values)
                fitted.append((hashed, counts[:0].copy()))
            else:
                fitted.append((dataclasses.replace(feature, values=values.to_pylist()), counts))
        return fitted

    def commonest(self, features: Sequence[CategoricalFeature], more: int) -> list[Vocabulary]:
        """Returns each feature's commonest values: as many as it has now, and `more`."""

        def count(feature: CategoricalFeature) -> pa.Table:
            limit = len(feature.values) + more
            query = f"{_TOTALS} HAVING total > 0"
            # Ranking is slow, and there are seldom so many values that it matters.
            totals = self._count(feature, f"{query} LIMIT $limit", limit=limit + 1)
            if len(totals) > limit:
                query += " ORDER BY total DESC, value LIMIT $limit"
                totals = self._count(feature, query, limit=limit)
            return totals

        return _vocabularies(count, features)

    def _count(self, feature: CategoricalFeature, query: str, **parameters: int) -> pa.Table:
        parts = pa.RecordBatchReader.from_batches(_PARTIAL_COUNTS, self._partial_counts(feature))
        with self.connection.cursor() as cursor:
            cursor.register("parts", parts)
            return cursor.sql(query, params=parameters).to_arrow_table()

    def _partial_counts(self, feature: CategoricalFeature) -> Iterator[pa.RecordBatch]:
        for cells, weights in self.read(feature.column):
            # A row counts as often as it outweighs the mean one, and at least once.
            row_counts = np.floor(np.maximum(weights + 1e-3, 1))
            values, counts = feature.count_values(cells, row_counts)
            yield pa.record_batch([values, counts.astype(np.int64)], _PARTIAL_COUNTS)


def _vocabularies(
    count: Callable[[CategoricalFeature], pa.Table], features: Sequence[CategoricalFeature]
) -> list[Vocabulary]:
    def sorted_totals(feature: CategoricalFeature) -> list[pa.Array]:
        totals = count(feature).sort_by("value")
        return [contiguous(totals["value"].cast(TEXT)), contiguous(totals["total"])]

    results = divided(sorted_totals, features, _COLUMNS_AT_ONCE)
    return [Vocabulary(values, counts.to_numpy()) for values, counts in results]
