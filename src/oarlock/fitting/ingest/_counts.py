"""Counts a column's values, on disk if they are many."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data._cells import TEXT

_SCHEMA = pa.schema({"value": TEXT, "count": pa.int64()})
_TOTALS = "SELECT value, sum(count)::BIGINT AS total FROM parts GROUP BY value"

#: Some values, and how often each occurs.
Part = tuple[pa.Array, NDArray[Any]]
Counted = tuple[list[str | None], NDArray[np.int64]]


def frequent(connection: Any, parts: Iterable[Part], least: int, most: int) -> Counted | None:
    """The sorted values that occur `least` times, with their counts; or None if over `most` do."""
    query = f"{_TOTALS} HAVING total >= $least LIMIT $most"
    found = _totals(connection, parts, query, least=least, most=most + 1)
    return None if len(found) > most else _sorted(found)


def commonest(connection: Any, parts: Iterable[Part], most: int) -> Counted:
    """The `most` values that occur most often, sorted, with their counts."""
    query = f"{_TOTALS} HAVING total > 0 ORDER BY total DESC, value LIMIT $most"
    return _sorted(_totals(connection, parts, query, most=most))


def _totals(connection: Any, parts: Iterable[Part], query: str, **params: int) -> pa.Table:
    batches = (pa.record_batch([v, counts.astype(np.int64)], _SCHEMA) for v, counts in parts)
    with connection.cursor() as cursor:
        cursor.register("parts", pa.RecordBatchReader.from_batches(_SCHEMA, batches))
        return cursor.sql(query, params=params).to_arrow_table()


def _sorted(found: pa.Table) -> Counted:
    found = found.sort_by("value")
    return found["value"].to_pylist(), found["total"].to_numpy()
