"""What the heads for two classes and for several have in common."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock.data.cells import Cells, Floats, Integers
from oarlock.models.heads._head import Head

#: A class that the training rows lack is taken to be this rare, so that the loss is finite.
_MIN_SHARE = 1e-6


class ClassificationHead(Head):
    """A label is encoded as the number of its class, and a constant is the share of each class."""

    is_classification = True
    criterion = "log_loss"

    def strata(self, labels: Floats) -> Integers:
        return labels.astype(int)

    def label_sums(self, labels: Floats, weights: Floats) -> Floats:
        return np.bincount(labels.astype(int), weights, len(self.class_values)).astype(np.float64)

    def best_constant(self, means: Floats) -> Floats:
        return means

    def constant_metrics(self, means: Floats, constant: Sequence[float]) -> dict[str, float]:
        return {
            "log_loss": float(-means @ np.log(np.maximum(constant, _MIN_SHARE))),
            "accuracy": float(means[np.argmax(constant)]),
        }

    def _log_shares(self, constant: Sequence[float], num_rows: int) -> Floats:
        """A class without rows counts as having a tenth of one."""
        return np.log(np.maximum(constant, 0.1 / num_rows))

    def _encode_classes(
        self, cells: Cells, numbers: Mapping[str, int], normalize: Callable[[str], str]
    ) -> NDArray[np.float32]:
        """Looks the normalised text of each row up in `numbers`."""
        found = [numbers.get(normalize(value or ""), -1) for value in cells.to_list()]
        classes = np.array(found, np.float32)
        if cells.count(classes < 0):
            raise ValueError(
                f"The label {self.column!r} has the value {cells.example(classes < 0)[:40]!r}, but "
                f"the model knows only {', '.join(map(repr, list(numbers)[:10]))}."
            )
        return classes[cells.codes]
