"""Computes the area under the ROC curve exactly, over any number of rows."""

import contextlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.database import out_of_core

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

#: This many scores are held in memory, and any more are sorted on disk.
_ROWS_IN_MEMORY = 2**21
#: Within each group, a positive row wins against the negative rows below it, and half wins a tie.
_QUERY = """
SELECT sum(total * wins / pairs) / sum(total), count(*) FROM (
    SELECT sum(positives * (up_to - negatives / 2)) AS wins,
        sum(positives) * sum(negatives) AS pairs, sum(positives + negatives) AS total
    FROM (
        SELECT *,
            sum(negatives) OVER (PARTITION BY part ORDER BY score ROWS UNBOUNDED PRECEDING) AS up_to
        FROM (
            SELECT part, score, sum(weight * label::INT) AS positives,
                sum(weight * (NOT label)::INT) AS negatives
            FROM scores GROUP BY part, score))
    GROUP BY part)
WHERE pairs > 0
"""


def auc(
    labels: NDArray[np.bool_],
    scores: NDArray[np.floating],
    weights: NDArray[np.floating] | None = None,
) -> float | None:
    """Returns the chance that a positive row outscores a negative one, with a tie counting half.

    It is None if the rows have only one class.
    """
    if weights is None:
        weights = np.ones(len(labels))
    ranks = np.unique(scores, return_inverse=True)[1]
    positives = np.bincount(ranks, weights * labels)
    negatives = np.bincount(ranks, weights * ~labels)
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None


class AucResult(NamedTuple):
    auc: float | None
    #: How many groups the AUC is a mean over.
    groups: int


class _Rows(NamedTuple):
    label: NDArray[np.bool_]
    score: NDArray[np.floating]
    weight: NDArray[np.floating]
    group: NDArray[np.unsignedinteger]


class StreamingAuc:
    """Accumulates rows for `auc`, and moves them to disk once they are many.

    If the rows have groups, the result is the mean AUC of the groups that have both classes,
    weighted by their rows' weights.
    """

    def __init__(self) -> None:
        self._pending: list[_Rows] = []
        self._pending_rows = 0
        self._has_groups = False
        self._cleanup = contextlib.ExitStack()
        self._database: DuckDBPyConnection | None = None

    def add(
        self,
        labels: NDArray[np.bool_],
        scores: NDArray[np.floating],
        weights: NDArray[np.floating],
        groups: NDArray[np.unsignedinteger] | None = None,
    ) -> None:
        self._has_groups = groups is not None
        if groups is None:
            groups = np.zeros(len(labels), np.uint8)
        self._pending.append(_Rows(labels, scores, weights, groups))
        self._pending_rows += len(labels)
        if self._pending_rows >= _ROWS_IN_MEMORY:
            self._spill()

    def result(self) -> AucResult:
        """Computes the AUC, and frees what is on disk."""
        with self._cleanup:
            if self._database is None and not self._has_groups:
                rows = self._join_pending()
                return AucResult(auc(rows.label, rows.score, rows.weight), groups=1)
            return AucResult(*self._spill().execute(_QUERY).fetchall()[0])

    def _join_pending(self) -> _Rows:
        return _Rows(*map(np.concatenate, zip(*self._pending, strict=True)))

    def _spill(self) -> "DuckDBPyConnection":
        """Moves the pending rows to the database, which it opens if need be, and returns it."""
        # Most evaluations never get here, and a trainer should not wait for Arrow to load.
        import pyarrow as pa

        if self._database is None:
            self._database = self._cleanup.enter_context(out_of_core())
            columns = "label BOOLEAN, score DOUBLE, weight DOUBLE, part UBIGINT"
            self._database.execute(f"CREATE TABLE scores ({columns})")
        if self._pending:
            self._database.from_arrow(pa.table(self._join_pending()._asdict())).insert_into(
                "scores"
            )
        self._pending = []
        self._pending_rows = 0
        return self._database
