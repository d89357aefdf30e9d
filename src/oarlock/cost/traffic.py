"""The ids that reach tables, and how many of them are distinct."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base.checks import check_integer
from oarlock._base.table_call import TableCall
from oarlock.cost.devices import check_amount

#: The exponent of Zipf's law that ids are taken to follow. 0 is uniform.
DEFAULT_SKEW = 1.05


@dataclass(frozen=True, kw_only=True, eq=False)
class Traffic:
    """What a training step asks of its tables. Every process must give the same.

    Attributes:
        batch_size: Examples in a step, over all devices.
        ids_per_example: By feature name, the mean length of its bags. The default is one id, or
            what the feature's `max_sequence_length` or `max_ids_per_batch` allows.
        vectors_per_example: By feature name, n for ids of shape [batch, n], which are not pooled.
        id_counts: By table name, how often each id occurs in some data, in any order.
        skew: For the other tables, the exponent of Zipf's law; 0 is uniform.
        dense: The rest of the step. Given one device's number of examples, it returns
            `(step, params, optimizer_state, *inputs)`, with shapes in place of arrays. The vectors
            are among the inputs, and `step` returns their gradients with the new state.
    """

    batch_size: int
    ids_per_example: Mapping[str, float] = field(default_factory=dict)
    vectors_per_example: Mapping[str, int] = field(default_factory=dict)
    id_counts: Mapping[str, Any] = field(default_factory=dict)
    skew: float = DEFAULT_SKEW
    dense: Callable[[int], tuple[Any, ...]] | None = None

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size, 1)
        check_amount("skew", self.skew, 10)
        if self.dense is not None and not callable(self.dense):
            raise TypeError("dense must be a function of a device's number of examples.")
        for what in ("ids_per_example", "vectors_per_example", "id_counts"):
            if not isinstance(getattr(self, what), Mapping):
                raise TypeError(f"{what} must be a dict by name, got {getattr(self, what)!r:.60}.")
        for name, count in self.ids_per_example.items():
            check_amount(f"Feature {name!r}: ids_per_example", count, 2**27)
        for name, count in self.vectors_per_example.items():
            check_integer(f"Feature {name!r}: vectors_per_example", count, 1, 2**27)
        for name, given in self.id_counts.items():
            counts = np.asarray(given, float)
            if counts.ndim != 1 or not (np.isfinite(counts) & (counts >= 0)).all():
                raise ValueError(f"Table {name!r}: id_counts must be a list of counts from 0 up.")


class Popularity(NamedTuple):
    """A table's ids, in groups that are about equally likely."""

    ids: NDArray[np.float64]
    #: Of drawing one given id of the group.
    chances: NDArray[np.float64]

    @staticmethod
    @functools.lru_cache(4096)
    def zipf(rows: int, skew: float) -> "Popularity":
        edges = _edges(rows)
        ids = np.diff(edges).astype(float)
        weights = np.sqrt((edges[:-1] + 1.0) * edges[1:]) ** -skew
        return Popularity(ids, weights / (weights * ids).sum())

    @staticmethod
    def counted(counts: Any) -> "Popularity":
        ranked = np.sort(np.asarray(counts, float))[::-1]
        edges = _edges(len(ranked))
        ids = np.diff(edges).astype(float)
        return Popularity(ids, np.add.reduceat(ranked, edges[:-1]) / ids / ranked.sum())

    def distinct(self, draws: float) -> int:
        """Rounded, so that plans do not depend on the last bit of a CPU's exponentials."""
        missed = np.log1p(-np.minimum(self.chances, 1 - 1e-12))
        return round(min(draws, float(-(self.ids * np.expm1(draws * missed)).sum())))


def distinct_rows(call: TableCall, skew: float) -> int:
    """How many distinct rows a kernel call is expected to touch, if ids follow Zipf's law."""
    return sum(Popularity.zipf(rows, skew).distinct(ids) for rows, ids in call.tables)


def _edges(count: int) -> NDArray[np.int64]:
    """Ranks at which groups start, each a tenth further on than the last; and `count`."""
    steps = math.ceil(math.log(count, 1.1)) + 1
    return np.unique(np.r_[0, np.geomspace(1, count, steps).round(), count].astype(np.int64))
