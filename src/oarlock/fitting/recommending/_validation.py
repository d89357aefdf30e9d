"""Measures a recommender on the held-out events after each epoch, and shows the figures."""

from collections.abc import Callable, Iterator

import numpy as np

from oarlock._base.batches import take
from oarlock._base.types import JsonObject, PyTree
from oarlock.data.cells import Integers
from oarlock.fitting.recommending._log import Split
from oarlock.fitting.recommending._recipe import Recipe
from oarlock.models.retrieval.metrics import NAMES
from oarlock.models.retrieval.model import POPULAR, Recommender
from oarlock.training import Hook, Trainer

#: The length of the lists in validation.
VALIDATION_K = 10


class Validation(Hook):
    """Gives a trainer its validation batches and its metrics, and shows a line for each epoch.

    The metrics are those of the very lists that the model would serve.
    """

    def __init__(self, recipe: Recipe, split: Split, show: Callable[[str], None]) -> None:
        self._recipe = recipe
        self._split = split
        self._show = show
        self._trainer: Trainer | None = None
        self._model: Recommender | None = None

    def batches(self, epoch: int) -> Iterator[PyTree]:
        # Copying the weights takes every process, and only one of them then computes the metrics.
        assert self._trainer is not None
        self._model = self._recipe.model(self._trainer)
        return self._recipe.validation_batches(self._split)

    def metrics(self) -> "_ListMetrics":
        return _ListMetrics(self._measure)

    def begin(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def after_validation(self, trainer: Trainer, record: JsonObject) -> None:
        self._show(
            f"Epoch {record['epoch']}: recall@{VALIDATION_K} {record['recall']:.4f}, "
            f"NDCG@{VALIDATION_K} {record['ndcg']:.4f}"
        )

    def end(self, trainer: Trainer) -> None:
        # The trainer refers to this object, so without this its tables would not be freed at once.
        self._trainer = self._model = None

    def _measure(self, rows: Integers) -> dict[str, float | None]:
        assert self._model is not None
        users, relevant = take((self._split.users, self._split.relevant), rows)
        figures = self._model.measure(users, relevant, VALIDATION_K, include_seen=False)
        popular = {f"{POPULAR}_{name}": figures[POPULAR][name] for name in NAMES}
        return {name: figures[name] for name in NAMES} | popular


class _ListMetrics:
    """Collects the positions of the held-out users in each batch, and measures all at the end."""

    def __init__(self, measure: Callable[[Integers], dict[str, float | None]]) -> None:
        self._measure = measure
        self._rows: list[Integers] = []

    def update(self, rows: Integers) -> None:
        self._rows.append(rows)

    def result(self) -> dict[str, float | None]:
        return self._measure(np.concatenate(self._rows))
