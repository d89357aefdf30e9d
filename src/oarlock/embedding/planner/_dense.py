"""Estimates the part of a step that is not its tables, for one device's share of the batch."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from oarlock._base.types import PyTree
from oarlock.cost.devices import Hardware
from oarlock.cost.estimator import Traced, analyse
from oarlock.cost.traffic import Traffic


class DenseCost(NamedTuple):
    """What the dense model costs in a step, on one device."""

    time_s: float
    peak_bytes: int
    #: The size of its parameters' gradient, which all devices add up in each step.
    gradient_bytes: int
    #: Sentences about what the estimate had to guess.
    unknowns: tuple[str, ...]


class _Trace(NamedTuple):
    step: Traced
    parameter_bytes: int


class DenseModel:
    """Estimates a dense step, and remembers the results, since a sweep asks for the same often.

    Args:
        describe: `Traffic.dense`. Given one device's number of examples, it returns
            `(step, params, optimizer_state, *inputs)`.
    """

    def __init__(self, describe: Callable[[int], Sequence[PyTree]]) -> None:
        self._describe = describe
        self._traces: dict[int, _Trace] = {}
        self._costs: dict[tuple[int, Hardware], DenseCost] = {}

    def cost(self, batch: int, hardware: Hardware) -> DenseCost:
        """Returns the cost of `batch` examples on one device."""
        if (batch, hardware) not in self._costs:
            trace = self._trace(batch)
            estimate = analyse(trace.step, hardware)[0]
            self._costs[batch, hardware] = DenseCost(
                estimate.time_s,
                estimate.peak_memory_bytes,
                trace.parameter_bytes,
                estimate.unknowns,
            )
        return self._costs[batch, hardware]

    def fits(self, batch: int, hardware: Hardware, free_bytes: int) -> bool:
        """Whether `batch` examples fit in `free_bytes` of one device."""
        # Tracing is slow. A model needs no less for a larger batch, so an earlier result may tell.
        for (known_batch, known_hardware), known in self._costs.items():
            if known_hardware.platform != hardware.platform:
                continue
            if known.peak_bytes <= free_bytes and known_batch >= batch:
                return True
            if known.peak_bytes > free_bytes and known_batch <= batch:
                return False
        return free_bytes >= 0 and self.cost(batch, hardware).peak_bytes <= free_bytes

    def _trace(self, batch: int) -> _Trace:
        if batch not in self._traces:
            given = self._describe(batch)
            if not isinstance(given, tuple | list) or len(given) < 3 or not callable(given[0]):
                raise TypeError("dense must return (step, params, optimizer_state, *inputs).")
            step, *arguments = given
            params = [leaf for leaf in jax.tree.leaves(arguments[0]) if hasattr(leaf, "dtype")]
            size = sum(math.prod(param.shape) * param.dtype.itemsize for param in params)
            # A training step donates its parameters and its optimizer's state.
            self._traces[batch] = _Trace(Traced(step, tuple(arguments), (0, 1)), size)
        return self._traces[batch]


_models: "weakref.WeakKeyDictionary[Traffic, DenseModel]" = weakref.WeakKeyDictionary()


def dense_model(traffic: Traffic) -> DenseModel | None:
    """Returns the traffic's dense model, the same one while the traffic lives, or None."""
    if traffic.dense is None:
        return None
    return _models.setdefault(traffic, DenseModel(traffic.dense))
