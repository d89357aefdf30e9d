"""The interface of a head: everything about a ready model that depends on its task."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

import jax
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.types import HostArray
from oarlock.data.cells import Cells, Floats, Integers, Mask
from oarlock.models.metrics import Metrics

#: A class, in the type that the label's column has.
ClassValue: TypeAlias = bool | int | float | str
#: Yields the label's column a chunk at a time, with the rows' weights. It can be called again.
ReadLabels: TypeAlias = Callable[[], Iterable[tuple[Cells, Floats]]]


class ClassScores(NamedTuple):
    """One class against all others, for a ROC curve."""

    name: str
    #: Whether each row has the class.
    has_class: Mask
    #: A number for each row that rises with the class's probability.
    scores: Floats


class Head(abc.ABC):
    """Encodes a label, and gives a network's outputs their loss, their meaning and their metrics.

    A head has no weights. It is fitted to the label's column and stored in the model's schema, so
    a subclass is a frozen dataclass of JSON values.

    In the methods, `outputs` has the shape [rows, num_outputs], and `labels` has the shape [rows]
    and comes from `encode`. A *constant* is what the training rows say without any column, in the
    form that `best_constant` gives.

    Attributes:
        column: The name of the label's column.
        task: The head's key in `HEADS`.
    """

    column: str
    task: str

    is_classification: ClassVar[bool]
    #: The metric by which epochs and models are compared. Lower is better.
    criterion: ClassVar[str]
    #: The metrics at the top of a report.
    headline_metrics: ClassVar[tuple[str, ...]]
    #: The titles of the two arrays that `calibration_pairs` returns.
    calibration_titles: ClassVar[tuple[str, str]]

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def class_values(self) -> list[ClassValue]:
        """The classes in the order of `probabilities`. A quantity has none."""
        return []

    @abc.abstractmethod
    def describe(self, constant: Sequence[float]) -> str:
        """Returns a phrase that tells the user what is predicted."""

    # Training

    @abc.abstractmethod
    def encode(self, cells: Cells) -> NDArray[np.float32]:
        """Returns each row's label as a number, or raises a ValueError for one that cannot be."""

    def refitted(self, read_labels: ReadLabels) -> Self:
        """Returns the head with any statistics of the labels taken from these rows alone."""
        return self

    @staticmethod
    @abc.abstractmethod
    def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns a loss for each vector along the outputs' last axis.

        `labels` has one axis less than `outputs`, and broadcasts against the leading ones.
        """

    @staticmethod
    @abc.abstractmethod
    def loss_curvature(outputs: jax.Array) -> jax.Array:
        """Returns the loss's second derivative by each output."""

    @abc.abstractmethod
    def initial_bias(self, constant: Sequence[float], num_rows: int) -> Floats | float:
        """Returns the outputs that predict the constant, which was fitted to `num_rows` rows."""

    @abc.abstractmethod
    def strata(self, labels: Floats) -> Integers:
        """Returns a number for each row. A random split holds out the same share of each."""

    def screening_targets(self, labels: Floats, weights: Floats) -> list[Floats | Mask]:
        """Returns the targets that columns are screened against, with the most important first.

        Each has a value for each row: 0 or 1 in a classification, and otherwise a quantity.
        """
        return [labels]

    # Predicting

    @abc.abstractmethod
    def predict(self, outputs: Floats) -> HostArray:
        """Returns what the user gets for each row."""

    def class_logits(self, outputs: Floats) -> Floats:
        """Returns logits of shape [rows, classes]. Only a classification has them."""
        raise NotImplementedError

    def output_types(self) -> dict[str, pa.DataType]:
        """Returns the columns of a file of predictions."""
        return {"prediction": pa.float64()}

    def output_columns(self, outputs: Floats) -> list[HostArray]:
        """Returns an array for each of `output_types`."""
        return [self.predict(outputs)]

    # Measuring

    @abc.abstractmethod
    def new_metrics(self) -> Metrics:
        """Returns an empty accumulator, which takes `metric_inputs` and then the weights."""

    @abc.abstractmethod
    def metric_inputs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        """Returns the predictions and the labels in the form that `new_metrics` takes."""

    @abc.abstractmethod
    def label_sums(self, labels: Floats, weights: Floats) -> Floats:
        """Returns the weighted sums from which a constant and its metrics follow."""

    @abc.abstractmethod
    def best_constant(self, means: Floats) -> Floats:
        """Returns the constant for rows whose `label_sums` over their weight are `means`."""

    @abc.abstractmethod
    def constant_metrics(self, means: Floats, constant: Sequence[float]) -> dict[str, float]:
        """Returns the metrics that `constant` gets on such rows."""

    @abc.abstractmethod
    def calibration_pairs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats | Mask]:
        """Returns what is predicted and what happened, whose means agree if it is calibrated."""

    def one_against_rest(
        self, outputs: Floats, labels: Floats, weights: Floats
    ) -> list[ClassScores]:
        """Returns the classes that a report draws a ROC curve for."""
        return []
