"""The head for several labels at once, which is made of a head for each."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.types import HostArray
from oarlock.data.cells import Chunk, Floats, Integers
from oarlock.models.heads._head import Head, ModelHead, ReadLabels, TaskRows
from oarlock.models.heads._registry import StoredHead
from oarlock.models.metrics import Metrics

#: The sum of the labels' mean losses.
JOINT_LOSS = "joint_loss"

_Array = TypeVar("_Array", HostArray, jax.Array)


def metric_name(metric: str, label: str) -> str:
    """Returns the name of one label's figure among those of several, such as "auc/clicked"."""
    return f"{metric}/{label}"


@dataclass(frozen=True)
class JointHead(ModelHead):
    """The outputs are those of each head in turn, and the loss is the sum of theirs.

    Encoded labels have the shape [rows, labels], with NaN for a missing one, which leaves that
    label's head out for the row. A constant is those of the heads, one after the other.
    """

    heads: list[StoredHead]
    task: Literal["joint"] = "joint"

    criterion = JOINT_LOSS
    headline_metrics = (JOINT_LOSS,)

    @property
    def parts(self) -> list[Head]:
        return self.heads

    @property
    def num_outputs(self) -> int:
        return sum(head.num_outputs for head in self.heads)

    def describe(self, constant: Sequence[float]) -> str:
        parts = zip(self.heads, self._constants(constant), strict=True)
        return ", and ".join(head.describe(own) for head, own in parts)

    def tasks(self, outputs: Floats, labels: Floats, weights: Floats) -> Iterator[TaskRows]:
        for number, (head, own) in enumerate(self.outputs_by_head(outputs)):
            rows = ~np.isnan(labels[:, number]) & (weights > 0)
            if rows.any():
                yield TaskRows(head, own[rows], labels[rows, number], weights[rows])

    def outputs_by_head(self, outputs: _Array) -> list[tuple[Head, _Array]]:
        parts = _cut(outputs, [head.num_outputs for head in self.heads])
        return list(zip(self.heads, parts, strict=True))

    # Training

    def encode_rows(self, chunk: Chunk) -> NDArray[np.float32]:
        columns = []
        for head in self.heads:
            cells = chunk[head.column]
            has_label = cells.filled_rows()
            columns.append(np.full(len(cells), np.nan, np.float32))
            columns[-1][has_label] = head.encode(cells[has_label].compacted())
        return np.column_stack(columns)

    def refitted_by(self, read_labels: Callable[[str], ReadLabels]) -> "JointHead":
        return JointHead([head.refitted(read_labels(head.column)) for head in self.heads])

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        total = jnp.zeros(outputs.shape[:-1], outputs.dtype)
        for number, (head, own) in enumerate(self.outputs_by_head(outputs)):
            is_missing = jnp.isnan(labels[..., number])
            # A NaN would reach the gradient even through the branch that is not taken.
            losses = head.loss(own, jnp.where(is_missing, 0, labels[..., number]))
            total += jnp.where(is_missing, 0, losses)
        return total

    def loss_curvature(self, outputs: jax.Array) -> jax.Array:
        parts = self.outputs_by_head(outputs)
        return jnp.concatenate([head.loss_curvature(own) for head, own in parts], axis=-1)

    def initial_bias(self, constant: Sequence[float], num_rows: int) -> Floats:
        parts = zip(self.heads, self._constants(constant), strict=True)
        return np.hstack([head.initial_bias(own, num_rows) for head, own in parts])

    def strata(self, labels: Floats) -> Integers:
        """Rows are told apart by the first label alone, as the combinations may be many."""
        first = labels[:, 0]
        return np.where(np.isnan(first), -1, self.heads[0].strata(np.nan_to_num(first)))

    # Predicting

    def output_types(self) -> dict[str, pa.DataType]:
        return {
            f"{head.column}_{name}": dtype
            for head in self.heads
            for name, dtype in head.output_types().items()
        }

    def output_columns(self, outputs: Floats) -> list[HostArray]:
        parts = self.outputs_by_head(outputs)
        return [column for head, own in parts for column in head.output_columns(own)]

    # Measuring

    def new_metrics(self) -> Metrics:
        return _JointMetrics(self)

    def metric_inputs(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return outputs, labels

    def label_sums(self, labels: Floats, weights: Floats) -> Floats:
        """Has for each head the weight of its rows, and then its own sums."""
        sums = []
        for head, own in zip(self.heads, labels.reshape(-1, len(self.heads)).T, strict=True):
            rows = ~np.isnan(own)
            sums += [weights[rows].sum(), *head.label_sums(own[rows], weights[rows])]
        return np.array(sums)

    def best_constant(self, means: Floats) -> Floats:
        """A head that has no rows gets 0 throughout."""
        parts = zip(self.heads, self._means(means), strict=True)
        return np.hstack([head.best_constant(own) for head, (_, own) in parts])

    def constant_metrics(self, means: Floats, constant: Sequence[float]) -> dict[str, float]:
        parts = zip(self.heads, self._means(means), self._constants(constant), strict=True)
        figures = {
            head.column: head.constant_metrics(own_means, own_constant)
            for head, (share, own_means), own_constant in parts
            if share
        }
        return self.joined_figures(figures)

    def merged_constant(
        self, old: Sequence[float], old_weight: float, sums: Floats, weight: float
    ) -> Floats:
        merged = []
        parts = zip(self.heads, self._constants(old), self._means(sums / weight), strict=True)
        for head, own, (share, means) in parts:
            if share:
                merged.append(head.merged_constant(own, old_weight, means * weight, weight))
            else:
                merged.append(np.array(own))
        return np.hstack(merged)

    def joined_figures(self, figures: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Names each label's figures apart, and adds the `JOINT_LOSS` of those labels."""
        heads = [head for head in self.heads if head.column in figures]
        total = sum(head.mean_loss(figures[head.column][head.criterion]) for head in heads)
        return {JOINT_LOSS: total} | {
            metric_name(metric, label): value
            for label, own in figures.items()
            for metric, value in own.items()
        }

    def _constants(self, constant: Sequence[float]) -> list[list[float]]:
        sizes = [len(head.best_constant(_no_sums(head))) for head in self.heads]
        return [part.tolist() for part in _cut(np.array(constant), sizes)]

    def _means(self, means: Floats) -> list[tuple[float, Floats]]:
        """Returns for each head its share of the rows, and its means over those."""
        parts = _cut(means, [1 + len(_no_sums(head)) for head in self.heads])
        return [(float(part[0]), part[1:] / (part[0] or 1)) for part in parts]


class _JointMetrics:
    """Measures each label on the rows that have it."""

    def __init__(self, head: JointHead) -> None:
        self._head = head
        self._metrics: dict[str, Metrics] = {}
        self._rows = collections.Counter[str]()

    def update(self, outputs: Floats, labels: Floats, weights: Floats) -> None:
        for head, *rows, own_weights in self._head.tasks(outputs, labels, weights):
            if head.column not in self._metrics:
                self._metrics[head.column] = head.new_metrics()
            self._metrics[head.column].update(*head.metric_inputs(*rows), own_weights)
            self._rows[head.column] += len(own_weights)

    def result(self) -> dict[str, float | None]:
        figures = {
            label: self._metrics[label].result() | {"rows": self._rows[label]}
            for label in self._head.columns
            if label in self._metrics
        }
        return self._head.joined_figures(figures)


def _no_sums(head: Head) -> Floats:
    return head.label_sums(np.zeros(0), np.zeros(0))


def _cut(array: _Array, sizes: Sequence[int]) -> list[_Array]:
    """Cuts the last axis into pieces of these sizes."""
    return [array[..., start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
