"""The interface of a head: everything about a ready model that depends on its task."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

import jax
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.types import HostArray
from oarlock.data.cells import Cells, Chunk, Floats, Integers, Mask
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


class TaskRows(NamedTuple):
    """One label's head, with the rows that have that label."""

    head: "Head"
    outputs: Floats
    labels: Floats
    weights: Floats


class ModelHead(abc.ABC):
    """Encodes the labels, and gives a network's outputs their loss, meaning and metrics.

    A head has no weights. It is fitted to the labels and stored in the model's schema, so a
    subclass is a frozen dataclass of JSON values. A `Head` has one label, a `JointHead` several.

    In the methods, `outputs` has the shape [rows, num_outputs], and `labels` comes from
    `encode_rows`. A *constant* is what the training rows say without any column, in the form that
    `best_constant` gives.
    """

    task: str

    #: The metric by which epochs and models are compared. Lower is better.
    criterion: ClassVar[str]
    #: The metrics at the top of a report.
    headline_metrics: ClassVar[tuple[str, ...]]

    @property
    @abc.abstractmethod
    def parts(self) -> list["Head"]:
        """The head of each label."""

    @property
    def columns(self) -> list[str]:
        """The names of the labels' columns."""
        return [head.column for head in self.parts]

    @property
    def num_outputs(self) -> int:
        return 1

    @abc.abstractmethod
    def describe(self, constant: Sequence[float]) -> str:
        """Returns a phrase that tells the user what is predicted."""

    @abc.abstractmethod
    def outputs_by_head(self, outputs: Floats) -> list[tuple["Head", Floats]]:
        """Returns each of `parts` with its own outputs."""

    @abc.abstractmethod
    def tasks(self, outputs: Floats, labels: Floats, weights: Floats) -> Iterator[TaskRows]:
        """Yields each of `parts` that has rows, with those."""

    # Training

    @abc.abstractmethod
    def encode_rows(self, chunk: Chunk) -> NDArray[np.float32]:
        """Returns each row's labels as numbers, or raises a ValueError for one that cannot be."""

    @abc.abstractmethod
    def refitted_by(self, read_labels: Callable[[str], ReadLabels]) -> "ModelHead":
        """Returns the head with any statistics of each label taken from these rows alone."""

    @abc.abstractmethod
    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns a loss for each vector along the outputs' last axis.

        The rows of `labels` broadcast against the leading axes of `outputs`.
        """

    @abc.abstractmethod
    def loss_curvature(self, outputs: jax.Array) -> jax.Array:
        """Returns the loss's second derivative by each output."""

    @abc.abstractmethod
    def initial_bias(self, constant: Sequence[float], num_rows: int) -> Floats | float:
        """Returns the outputs that predict the constant, which was fitted to `num_rows` rows."""

    @abc.abstractmethod
    def strata(self, labels: Floats) -> Integers:
        """Returns a number for each row. A random split holds out the same share of each."""

    # Predicting

    @abc.abstractmethod
    def output_types(self) -> dict[str, pa.DataType]:
        """Returns the columns of a file of predictions."""

    @abc.abstractmethod
    def output_columns(self, outputs: Floats) -> list[HostArray]:
        """Returns an array for each of `output_types`."""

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

    def merged_constant(
        self, old: Sequence[float], old_weight: float, sums: Floats, weight: float
    ) -> Floats:
        """Returns the constant for the rows behind `old` and for new ones with these sums."""
        return np.average([old, self.best_constant(sums / weight)], 0, [old_weight, weight])


class Head(ModelHead):
    """The head of one label, whose encoded labels have the shape [rows].

    Attributes:
        column: The name of the label's column.
        task: The head's key in `HEADS`.
    """

    column: str

    is_classification: ClassVar[bool]
    #: The titles of the two arrays that `calibration_pairs` returns.
    calibration_titles: ClassVar[tuple[str, str]]

    @property
    def parts(self) -> list["Head"]:
        return [self]

    @property
    def class_values(self) -> list[ClassValue]:
        """The classes in the order of `probabilities`. A quantity has none."""
        return []

    def outputs_by_head(self, outputs: Floats) -> list[tuple["Head", Floats]]:
        return [(self, outputs)]

    def tasks(self, outputs: Floats, labels: Floats, weights: Floats) -> Iterator[TaskRows]:
        yield TaskRows(self, outputs, labels, weights)

    # Training

    @abc.abstractmethod
    def encode(self, cells: Cells) -> NDArray[np.float32]:
        """Does what `encode_rows` does, given the label's column."""

    def encode_rows(self, chunk: Chunk) -> NDArray[np.float32]:
        return self.encode(chunk[self.column])

    def refitted(self, read_labels: ReadLabels) -> Self:
        """Does what `refitted_by` does, given the label's column."""
        return self

    def refitted_by(self, read_labels: Callable[[str], ReadLabels]) -> Self:
        return self.refitted(read_labels(self.column))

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
        return {"prediction": pa.float64()}

    def output_columns(self, outputs: Floats) -> list[HostArray]:
        return [self.predict(outputs)]

    # Measuring

    def mean_loss(self, criterion: float) -> float:
        """Returns the mean `loss` of rows on which the `criterion` has this value."""
        return criterion

    @abc.abstractmethod
    def calibration_pairs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats | Mask]:
        """Returns what is predicted and what happened, whose means agree if it is calibrated."""

    def one_against_rest(
        self, outputs: Floats, labels: Floats, weights: Floats
    ) -> list[ClassScores]:
        """Returns the classes that a report draws a ROC curve for."""
        return []
