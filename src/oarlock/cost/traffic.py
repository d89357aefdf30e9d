"""The ids that reach tables in a step, and how many of them are distinct.

A table's cost depends mostly on how many different rows a batch touches. `Traffic` is how a user
describes the ids, and `Popularity` turns such a description into an expected number of rows.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock._base.checks import check_integer
from oarlock._base.table_call import TableCall
from oarlock._base.types import PyTree
from oarlock.cost._checks import check_amount

#: The exponent of Zipf's law that ids are assumed to follow. 0 would be uniform.
DEFAULT_SKEW = 1.05
MAX_SKEW = 10
_MAX_PER_EXAMPLE = 2**27
#: Each group of about equally likely ids starts at a rank this many times that of the one before.
_GROUP_GROWTH = 1.1


@dataclass(frozen=True, kw_only=True, eq=False)
class Traffic:
    """What a training step asks of its tables. Every process of a job must give the same.

    Args:
        batch_size: The examples in a step, over all devices.
        ids_per_example: By feature name, the mean length of its bags. The default is one id, or
            what the feature's `max_sequence_length` or `max_ids_per_batch` allows.
        vectors_per_example: By feature name, n for ids of shape [batch, n], which are not pooled.
        id_counts: By table name, how often each id occurs in some data: a vector with at most one
            count for each row, in any order.
        skew: The exponent of Zipf's law for the tables without `id_counts`; 0 is uniform.
        dense: The rest of the step. Given one device's number of examples, it returns
            `(step, params, optimizer_state, *inputs)`, with shapes in place of arrays. The vectors
            are among the inputs, and `step` returns their gradients with the new state.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a number is out of range, or `id_counts` has a negative or infinite count.

    Example:
        >>> import oarlock as ol
        >>> users = ol.Table("user", rows=400_000_000, dim=128, optimizer=ol.optim.Adagrad(0.05))
        >>> embedding = ol.Embedding({"friends": ol.Feature(users)})
        >>> traffic = ol.cost.Traffic(batch_size=4096, ids_per_example={"friends": 20})
        >>> plan = embedding.plan(traffic, hardware="a100", devices=4)
        >>> plan.fits, plan.fewest_devices
        (False, 6)
    """

    batch_size: int
    ids_per_example: Mapping[str, float] = field(default_factory=dict)
    vectors_per_example: Mapping[str, int] = field(default_factory=dict)
    id_counts: Mapping[str, ArrayLike] = field(default_factory=dict)
    skew: float = DEFAULT_SKEW
    dense: Callable[[int], tuple[PyTree, ...]] | None = None

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size, 1)
        check_amount("skew", self.skew, MAX_SKEW)
        if self.dense is not None and not callable(self.dense):
            raise TypeError("dense must be a function of a device's number of examples.")
        for setting in ("ids_per_example", "vectors_per_example", "id_counts"):
            value = getattr(self, setting)
            if not isinstance(value, Mapping):
                raise TypeError(f"{setting} must be a dict by name, got {value!r:.60}.")
        for name, count in self.ids_per_example.items():
            check_amount(f"Feature {name!r}: ids_per_example", count, _MAX_PER_EXAMPLE)
        for name, count in self.vectors_per_example.items():
            check_integer(f"Feature {name!r}: vectors_per_example", count, 1, _MAX_PER_EXAMPLE)
        for name, given in self.id_counts.items():
            counts = np.asarray(given, float)
            if counts.ndim != 1 or not (np.isfinite(counts) & (counts >= 0)).all():
                raise ValueError(
                    f"Table {name!r}: id_counts must be a list of counts of at least 0."
                )


class Popularity(NamedTuple):
    """How likely a table's ids are.

    The ids are ranked, and put in groups that are about equally likely. The groups grow
    geometrically, so that a billion rows take only some two hundred of them.
    """

    #: [groups]: how many ids each group has.
    ids: NDArray[np.float64]
    #: [groups]: the probability that a draw gives one particular id of the group.
    chances: NDArray[np.float64]

    @staticmethod
    @functools.lru_cache(4096)
    def zipf(rows: int, skew: float) -> "Popularity":
        """Ids whose probability is proportional to `rank ** -skew`."""
        edges = _group_edges(rows)
        group_sizes = np.diff(edges).astype(float)
        middle_ranks = np.sqrt((edges[:-1] + 1.0) * edges[1:])
        weights = middle_ranks**-skew
        return Popularity(group_sizes, weights / (weights * group_sizes).sum())

    @staticmethod
    def counted(counts: ArrayLike) -> "Popularity":
        """Ids whose probability is proportional to these counts, of which some must be positive."""
        ranked = np.sort(np.asarray(counts, float))[::-1]
        edges = _group_edges(len(ranked))
        group_sizes = np.diff(edges).astype(float)
        mean_counts = np.add.reduceat(ranked, edges[:-1]) / group_sizes
        return Popularity(group_sizes, mean_counts / ranked.sum())

    def distinct(self, draws: float) -> int:
        """The expected number of different ids among this many independent draws."""
        log_missed_once = np.log1p(-np.minimum(self.chances, 1 - 1e-12))
        chances_of_being_drawn = -np.expm1(draws * log_missed_once)
        expected = float((self.ids * chances_of_being_drawn).sum())
        # It is rounded so that plans do not depend on the last bit of a CPU's exponentials.
        return round(min(draws, expected))


def distinct_rows(call: TableCall, skew: float) -> int:
    """How many distinct rows a kernel call is expected to touch, if ids follow Zipf's law."""
    return sum(Popularity.zipf(rows, skew).distinct(ids) for rows, ids in call.tables)


def _group_edges(id_count: int) -> NDArray[np.int64]:
    """The rank at which each group starts, counting from 0, and then `id_count`."""
    steps = math.ceil(math.log(id_count, _GROUP_GROWTH)) + 1
    edges = np.r_[0, np.geomspace(1, id_count, steps).round(), id_count]
    return np.unique(edges.astype(np.int64))
