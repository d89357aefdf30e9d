"""Exact metrics over any number of rows, in float64 and in bounded memory."""

import tempfile
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock.models._heads import probabilities

#: AUC holds this many scores, and sorts any more on disk.
_ROWS_IN_MEMORY = 2**22
_DOUBLED_WINS = """
SELECT sum(positives::HUGEINT * (2 * up_to - negatives)) FROM (
    SELECT *, sum(negatives) OVER (ORDER BY score ROWS UNBOUNDED PRECEDING) AS up_to FROM (
        SELECT score, count(*) FILTER (label) AS positives, count(*) FILTER (NOT label) AS negatives
        FROM scores GROUP BY score))
"""


class Metrics(Protocol):
    """Gets the loss function's outputs for the real rows of each batch, as NumPy arrays."""

    def update(self, *args: Any, **keywords: Any) -> None: ...

    def result(self) -> dict[str, float | None]: ...


class RegressionMetrics:
    """`rmse`, and `calibration`: the mean prediction over the mean label, or None if that is 0."""

    def __init__(self) -> None:
        self._rows = 0
        self._sums = np.zeros(3)

    def update(self, predictions: Any, labels: Any) -> None:
        predictions, labels = _paired(predictions, labels)
        self._rows += len(labels)
        self._sums += np.square(predictions - labels).sum(), predictions.sum(), labels.sum()

    def result(self) -> dict[str, float | None]:
        squares, predicted, labelled = self._sums.tolist()
        calibration = predicted / labelled if labelled else None
        return {"calibration": calibration, "rmse": (squares / self._rows) ** 0.5}


class BinaryMetrics:
    """`auc` (None for one class), `log_loss`, `accuracy`, `calibration` and `rmse`."""

    def __init__(self) -> None:
        self._of_probabilities = RegressionMetrics()
        self._auc = _Auc()
        self._rows = self._right = 0
        self._loss = 0.0

    def update(self, logits: Any, labels: Any) -> None:
        logits, labels = _paired(logits, labels)
        if len(others := labels[(labels != 0) & (labels != 1)]):
            raise ValueError(f"BinaryMetrics needs labels of 0 and 1, got {others[0]:g}.")
        is_positive = labels == 1
        self._of_probabilities.update(probabilities(logits), labels)
        self._auc.add(is_positive, logits)
        self._rows += len(labels)
        self._right += int(((logits > 0) == is_positive).sum())
        self._loss += float(np.logaddexp(0, np.where(is_positive, -logits, logits)).sum())

    def result(self) -> dict[str, float | None]:
        own = {"log_loss": self._loss / self._rows, "accuracy": self._right / self._rows}
        return {"auc": self._auc.result(), **own, **self._of_probabilities.result()}


def auc(labels: NDArray[np.bool_], scores: NDArray[Any]) -> float:
    """The chance that a positive row outscores a negative one, with a tie counting half."""
    positives, negatives = np.sort(scores[labels]), np.sort(scores[~labels])
    below, up_to = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    return int(below.sum() + up_to.sum()) / (2 * len(positives) * len(negatives))


class _Auc:
    def __init__(self) -> None:
        self._held: list[tuple[NDArray[np.bool_], NDArray[np.float64]]] = []
        self._held_rows = self._positives = self._negatives = 0
        self._database: Any = None

    def add(self, labels: NDArray[np.bool_], scores: NDArray[np.float64]) -> None:
        self._held.append((labels, scores))
        self._held_rows += len(labels)
        self._positives += int(labels.sum())
        self._negatives += int((~labels).sum())
        if self._held_rows >= _ROWS_IN_MEMORY:
            self._spill()

    def result(self) -> float | None:
        try:
            if not self._positives or not self._negatives:
                return None
            if self._database is None:
                return auc(*self._joined())
            if self._held:
                self._spill()
            doubled = self._database.execute(_DOUBLED_WINS).fetchone()[0]
            return doubled / (2 * self._positives * self._negatives)
        finally:
            if self._database is not None:
                self._database.close()
                self._folder.cleanup()

    def _joined(self) -> list[NDArray[Any]]:
        return list(map(np.concatenate, zip(*self._held, strict=True)))

    def _spill(self) -> None:
        import duckdb
        import pyarrow as pa

        if self._database is None:
            self._folder = tempfile.TemporaryDirectory(prefix="oarlock-")
            limits = {"memory_limit": "512MB", "threads": "2", "enable_progress_bar": "false"}
            self._database = duckdb.connect(Path(self._folder.name) / "scores")
            self._database.execute("; ".join(f"SET {k} = '{v}'" for k, v in limits.items()))
            self._database.execute("CREATE TABLE scores (label BOOLEAN, score DOUBLE)")
        self._database.from_arrow(pa.table(self._joined(), ["label", "score"])).insert_into(
            "scores"
        )
        self._held, self._held_rows = [], 0


def _paired(predictions: Any, labels: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    a, b = (np.asarray(x, np.float64) for x in (predictions, labels))
    if a.squeeze().shape != b.squeeze().shape:
        raise ValueError(f"The predictions have shape {a.shape}, but the labels have {b.shape}.")
    return a.ravel(), b.ravel()
