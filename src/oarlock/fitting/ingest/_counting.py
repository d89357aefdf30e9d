"""Counts the values of categorical features in the training rows, on disk if they are many."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from oarlock.data.cells import TEXT, Cells, Chunk, Floats, Integers, contiguous
from oarlock.fitting.ingest._dividing import divided
from oarlock.models.schema import CategoricalFeature, representatives

_COUNTS = pa.schema({"value": TEXT, "count": pa.int64()})
#: No more columns than this are counted at once, since they share the database's memory.
_COLUMNS_AT_ONCE = 2
#: The counts of neighbouring chunks are added up in memory until they have about this size.
_RUN_BYTES = 2**25
_MERGE_RUNS = """
    SELECT value, sum(count)::BIGINT AS total FROM runs GROUP BY value HAVING total >= $min_count
    ORDER BY total DESC, value LIMIT $limit
"""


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
            Those are None if all rows weigh the same.
        rows: How many such rows there are.
        sample: Some of all rows. A column's use and range need no labels, so they are also taken
            from the held-out rows, which the kept model has to learn from too.
        sample_weights: The weights of the sample's rows.
        connection: The database that adds up the counts which do not fit in memory.
        min_count: How often a value must occur to get a row.
        max_values: The limit on the size of a vocabulary.
    """

    read: Callable[[str], Iterable[tuple[Cells, Floats | None]]]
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
        found = self._vocabularies(features, self.min_count, lambda _: self.max_values + 1)
        fitted = []
        for feature, (values, counts) in zip(features, found, strict=True):
            if len(values) > self.max_values:
                hashed = dataclasses.replace(feature, buckets=2 * self.max_values)
                fitted.append((hashed, counts[:0].copy()))
            else:
                fitted.append((dataclasses.replace(feature, values=values.to_pylist()), counts))
        return fitted

    def commonest(self, features: Sequence[CategoricalFeature], more: int) -> list[Vocabulary]:
        """Returns each feature's commonest values: as many as it has now, and `more`."""
        return self._vocabularies(features, 1, lambda feature: len(feature.values) + more)

    def _vocabularies(
        self,
        features: Sequence[CategoricalFeature],
        min_count: int,
        limit_of: Callable[[CategoricalFeature], int],
    ) -> list[Vocabulary]:
        def count(feature: CategoricalFeature) -> pa.StructArray:
            totals = self._count(feature, min_count, limit_of(feature)).sort_by("value")
            return pa.StructArray.from_arrays(list(map(contiguous, totals.columns)), _COUNTS.names)

        results = divided(count, features, _COLUMNS_AT_ONCE)
        return [Vocabulary(x.field("value"), x.field("count").to_numpy()) for x in results]

    def _count(self, feature: CategoricalFeature, min_count: int, limit: int) -> pa.Table:
        """Returns the `limit` commonest of the values that occur `min_count` times."""
        runs = self._runs(feature)
        first_runs = list(itertools.islice(runs, 2))
        if len(first_runs) > 1:
            stream = pa.RecordBatchReader.from_batches(_COUNTS, itertools.chain(first_runs, runs))
            with self.connection.cursor() as cursor:
                cursor.register("runs", stream)
                merged = cursor.sql(_MERGE_RUNS, params={"min_count": min_count, "limit": limit})
                return merged.to_arrow_table().rename_columns(_COUNTS.names).cast(_COUNTS)
        totals = pa.Table.from_batches(first_runs, _COUNTS)
        totals = totals.filter(pc.greater_equal(totals["count"], min_count))
        if len(totals) > limit:
            return totals.sort_by([("count", "descending"), ("value", "ascending")])[:limit]
        return totals

    def _runs(self, feature: CategoricalFeature) -> Iterator[pa.RecordBatch]:
        """Yields the distinct values of each run of chunks, with their counts in that run."""
        parts: list[tuple[pa.Array, Floats | Integers]] = []
        size = 0
        for cells, weights in self.read(feature.column):
            # A row counts as often as it outweighs the mean one, and at least once.
            row_counts = None if weights is None else np.floor(np.maximum(weights + 1e-3, 1))
            values, counts = feature.count_values(cells, row_counts)
            parts.append((values, counts))
            size += values.nbytes + counts.nbytes
            if size > _RUN_BYTES:
                yield _add_up(parts)
                parts, size = [], 0
        if parts:
            yield _add_up(parts)


def _add_up(parts: Sequence[tuple[pa.Array, Floats | Integers]]) -> pa.RecordBatch:
    values = pa.concat_arrays([values for values, _ in parts])
    counts = np.concatenate([counts for _, counts in parts], dtype=np.float64)
    totals = np.bincount(representatives(values), counts)
    kept = np.flatnonzero(totals > 0)
    return pa.record_batch([values.take(kept), totals[kept].astype(np.int64)], _COUNTS)
