"""Chooses a sharding for each table: the quickest step that stays within a memory budget.

Families do not affect each other's cost. Each gets a list of choices of which none is both quicker
and leaner than another, and the lists are then combined as in a knapsack problem.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.embedding.planner._tables import Family, Load, Price

#: How many choices are priced, over all families, in trying one table at a time.
_TRIES = 3000
#: How many sizes of the replicated set are tried, and how many combinations are kept.
_THRESHOLDS, _KEPT = 24, 256


class Choice(NamedTuple):
    shardings: tuple[str, ...]
    price: Price


def options(load: Load) -> tuple[str, ...]:
    """The first wins a tie."""
    if load.sharding is not None:
        return (load.sharding,)
    return ("rows", "replicated", "table", "columns")[: 3 + load.form.splits]


def choices(families: Sequence[Family], quickly: bool = False) -> list[list[Choice]]:
    """For each family, from the leanest to the quickest. `quickly` is enough for the leanest."""
    return [_front(family, 0 if quickly else _TRIES // len(families)) for family in families]


def least_bytes(fronts: Sequence[Sequence[Choice]]) -> int:
    return sum(front[0].price.memory_bytes for front in fronts)


def best(fronts: Sequence[Sequence[Choice]], budget: float) -> list[Choice]:
    """One from each list. If no combination is within the budget, the leanest."""
    if sum(front[-1].price.memory_bytes for front in fronts) <= budget:
        return [front[-1] for front in fronts]
    spare = budget - least_bytes(fronts)
    extra, times, steps = np.zeros(1), np.zeros(1), []
    for front in fronts:
        costs = [choice.price.memory_bytes - front[0].price.memory_bytes for choice in front]
        extra = np.add.outer(extra, costs).ravel()
        times = np.add.outer(times, [choice.price.time_s for choice in front]).ravel()
        kept = _undominated(extra, times)
        kept = kept[extra[kept] <= max(spare, 0)]
        kept = kept[np.unique(np.linspace(0, len(kept) - 1, _KEPT).round().astype(int))]
        extra, times = extra[kept], times[kept]
        steps.append(kept)
    chosen, position = [], -1
    for front, kept in zip(reversed(fronts), reversed(steps), strict=True):
        position, own = divmod(int(kept[position]), len(front))
        chosen.append(front[own])
    return chosen[::-1]


def _front(family: Family, tries: int) -> list[Choice]:
    prices = {start: family.price(start) for start in dict.fromkeys(_starts(family.loads))}
    explored: set[tuple[str, ...]] = set()
    while True:
        found = [Choice(*pair) for pair in prices.items()]
        memory, times = np.array([(c.price.memory_bytes, c.price.time_s) for c in found]).T
        front = [found[i] for i in _undominated(memory, times)]
        origin = next((c.shardings for c in front[::-1] if c.shardings not in explored), None)
        # Among many tables no single one matters, and the thresholds have done what can be.
        if origin is None or tries < 3 * len(origin):
            return front
        explored.add(origin)
        for position, load in enumerate(family.loads):
            for option in options(load):
                if (changed := (*origin[:position], option, *origin[position + 1 :])) not in prices:
                    prices[changed], tries = family.price(changed), tries - 1


def _starts(loads: Sequence[Load]) -> Iterator[tuple[str, ...]]:
    """The tables with the fewest rows for their ids are replicated, and the rest split alike."""
    free = [i for i, load in enumerate(loads) if load.sharding is None]
    free.sort(key=lambda i: loads[i].rows / max(loads[i].ids, 1e-9))
    uniform = [
        np.array([rest if rest in own else own[0] for own in map(options, loads)], object)
        for rest in ("rows", "table", "columns")
    ]
    for count in np.unique(np.linspace(0, len(free), _THRESHOLDS).round().astype(int)):
        for shardings in uniform:
            shardings[free[:count]] = "replicated"
            yield tuple(shardings)


def _undominated(memory: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Positions, by rising memory and falling time."""
    order = np.lexsort((times, memory))
    earlier = np.minimum.accumulate(np.r_[np.inf, times[order][:-1]])
    return order[times[order] < earlier]
