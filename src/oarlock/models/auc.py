"""AUC, exactly, over any number of rows."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: This many scores are held, and any more are sorted on disk.
_ROWS_IN_MEMORY = 2**21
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


def auc(labels: NDArray[np.bool_], scores: NDArray[Any], weights: Any = None) -> float | None:
    """The chance that a positive row outscores a negative one, with a tie counting half."""
    weights = np.ones(len(labels)) if weights is None else weights
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, weights * own) for own in (labels, ~labels))
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None


class Auc:
    """With groups, it is the mean over those that have both classes, by their weight."""

    def __init__(self) -> None:
        self._held: list[tuple[Any, ...]] = []
        self._held_rows, self._has_groups = 0, False
        self._stack = contextlib.ExitStack()
        self._database: Any = None

    def add(self, labels: Any, scores: Any, weights: Any, groups: Any = None) -> None:
        self._has_groups = groups is not None
        groups = np.zeros(len(labels), np.uint8) if groups is None else groups
        self._held.append((labels, scores, weights, groups))
        self._held_rows += len(labels)
        if self._held_rows >= _ROWS_IN_MEMORY:
            self._spill()

    def result(self) -> tuple[float | None, int]:
        """And the number of groups that it is over."""
        with self._stack:
            if self._database is None and not self._has_groups:
                return auc(*self._joined()[:3]), 1
            if self._held:
                self._spill()
            return self._database.execute(_QUERY).fetchone()

    def _joined(self) -> list[NDArray[Any]]:
        return list(map(np.concatenate, zip(*self._held, strict=True)))

    def _spill(self) -> None:
        import pyarrow as pa

        from oarlock.data.database import out_of_core

        if self._database is None:
            self._database = self._stack.enter_context(out_of_core())
            columns = "label BOOLEAN, score DOUBLE, weight DOUBLE, part UBIGINT"
            self._database.execute(f"CREATE TABLE scores ({columns})")
        table = pa.table(self._joined(), ["label", "score", "weight", "part"])
        self._database.from_arrow(table).insert_into("scores")
        self._held, self._held_rows = [], 0
