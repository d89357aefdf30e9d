"""The head for a label with several classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.types import HostArray
from oarlock.data.cells import TEXT, Cells, Floats, Integers, Mask
from oarlock.models.activations import softmax
from oarlock.models.heads._classification import ClassificationHead
from oarlock.models.heads._head import ClassScores, ClassValue
from oarlock.models.metrics import ClassMetrics, Metrics

#: Only so many of the commonest classes are used to screen columns, and get a ROC curve.
_SCREENED_CLASSES = 4
_PLOTTED_CLASSES = 8


@dataclass(frozen=True)
class MulticlassHead(ClassificationHead):
    """The outputs are a logit for each class, and a prediction is the likeliest class.

    Attributes:
        names: The text of each class. Its letter case does not matter in the data.
        classes: The same in the data's own type. Format version 2 has none.
    """

    column: str
    names: list[str]
    classes: list[ClassValue] | None = None
    task: Literal["multiclass"] = "multiclass"

    headline_metrics = "accuracy", "log_loss"
    calibration_titles = "Probability of the likeliest class", "Share in which it is right"

    @property
    def num_outputs(self) -> int:
        return len(self.names)

    @property
    def class_values(self) -> list[ClassValue]:
        return list(self.names) if self.classes is None else list(self.classes)

    def describe(self, constant: Sequence[float]) -> str:
        names = list_briefly(self.names)
        return f"{self.column!r} as one of {len(self.names)} classes ({names}); see --task"

    def encode(self, cells: Cells) -> NDArray[np.float32]:
        numbers = {name.casefold(): number for number, name in enumerate(self.names)}
        return self._encode_classes(cells, numbers, str.casefold)

    @staticmethod
    def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
        one_hot = jax.nn.one_hot(labels.astype(jnp.int32), outputs.shape[-1], dtype=outputs.dtype)
        return optax.losses.softmax_cross_entropy(outputs, one_hot)

    @staticmethod
    def loss_curvature(outputs: jax.Array) -> jax.Array:
        probabilities = jax.nn.softmax(outputs)
        return probabilities * (1 - probabilities)

    def initial_bias(self, constant: Sequence[float], num_rows: int) -> Floats:
        return self._log_shares(constant, num_rows)

    def screening_targets(self, labels: Floats, weights: Floats) -> list[Floats | Mask]:
        return [labels == number for number in _commonest(labels, weights, _SCREENED_CLASSES)]

    def predict(self, outputs: Floats) -> HostArray:
        return np.array(self.class_values)[outputs.argmax(1)]

    def class_logits(self, outputs: Floats) -> Floats:
        return outputs

    def output_types(self) -> dict[str, pa.DataType]:
        classes = self.class_values
        class_type = TEXT if isinstance(classes[0], str) else pa.array(classes).type
        probabilities = {f"probability_{name}": pa.float64() for name in self.names}
        return {"prediction": class_type} | probabilities

    def output_columns(self, outputs: Floats) -> list[HostArray]:
        return [self.predict(outputs), *softmax(outputs).T]

    def new_metrics(self) -> Metrics:
        return ClassMetrics()

    def metric_inputs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return outputs, labels

    def calibration_pairs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Mask]:
        return softmax(outputs).max(1), outputs.argmax(1) == labels

    def one_against_rest(
        self, outputs: Floats, labels: Floats, weights: Floats
    ) -> list[ClassScores]:
        probabilities = softmax(outputs)
        return [
            ClassScores(self.names[number], labels == number, probabilities[:, number])
            for number in _commonest(labels, weights, _PLOTTED_CLASSES)
        ]


def list_briefly(names: Sequence[str]) -> str:
    """Joins the first five names, with dots for the others."""
    return ", ".join([*names[:5], "..."] if len(names) > 5 else names)


def _commonest(labels: Floats, weights: Floats, count: int) -> Integers:
    return np.argsort(-np.bincount(labels.astype(int), weights), kind="stable")[:count]
