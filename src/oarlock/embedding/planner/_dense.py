"""The part of a step that is not its tables, traced for one device's share of the batch."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from oarlock.cost.devices import Hardware
from oarlock.cost.estimator import Traced, analyse
from oarlock.cost.traffic import Traffic


class Dense(NamedTuple):
    time_s: float
    peak_bytes: int
    #: What all devices add up in each step.
    gradient_bytes: int
    unknowns: tuple[str, ...]


class DensePart:
    """Remembers what it has worked out, since a sweep asks for the same again and again."""

    def __init__(self, describe: Callable[[int], tuple[Any, ...]]) -> None:
        self._describe = describe
        self._traces: dict[int, tuple[Traced, int]] = {}
        self._costs: dict[tuple[int, Hardware], Dense] = {}

    def cost(self, batch: int, hardware: Hardware) -> Dense:
        if (batch, hardware) not in self._costs:
            traced, size = self._traced(batch)
            cost = analyse(traced, hardware)[0]
            found = Dense(cost.time_s, cost.peak_memory_bytes, size, cost.unknowns)
            self._costs[batch, hardware] = found
        return self._costs[batch, hardware]

    def fits(self, batch: int, hardware: Hardware, room: int) -> bool:
        # Tracing is slow, and a model needs no less for a larger batch.
        for (known, on), dense in self._costs.items():
            fits = dense.peak_bytes <= room
            if on.platform == hardware.platform and (known >= batch if fits else known <= batch):
                return fits
        return room >= 0 and self.cost(batch, hardware).peak_bytes <= room

    def _traced(self, batch: int) -> tuple[Traced, int]:
        if batch not in self._traces:
            given = self._describe(batch)
            if not isinstance(given, tuple | list) or len(given) < 3 or not callable(given[0]):
                raise TypeError("dense must return (step, params, optimizer_state, *inputs).")
            params = (x for x in jax.tree.leaves(given[1]) if hasattr(x, "dtype"))
            size = sum(math.prod(x.shape) * x.dtype.itemsize for x in params)
            self._traces[batch] = Traced(given[0], tuple(given[1:]), (0, 1)), size
        return self._traces[batch]


_parts: "weakref.WeakKeyDictionary[Traffic, DensePart]" = weakref.WeakKeyDictionary()


def dense_part(traffic: Traffic) -> DensePart | None:
    return traffic.dense and _parts.setdefault(traffic, DensePart(traffic.dense))
