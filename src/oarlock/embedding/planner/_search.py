"""Chooses a sharding for each table: the quickest step that stays within a memory budget.

Groups of tables do not affect each other's cost. Each group gets a Pareto front: the choices for
which no other is both quicker and smaller. One choice is then taken from each front, as in a
knapsack problem.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock.embedding.planner._group import TableGroup
from oarlock.embedding.planner._stack_cost import Cost
from oarlock.embedding.planner._workload import TableWorkload

#: How many choices the local search prices, over all groups.
_LOCAL_SEARCH_BUDGET = 3000
#: How many sizes of the set of replicated tables are tried.
_REPLICATED_SET_SIZES = 24
#: How many combinations the knapsack keeps after each group.
_KEPT_COMBINATIONS = 256


class Choice(NamedTuple):
    """A sharding for each table of a group, and what they cost."""

    shardings: tuple[str, ...]
    cost: Cost


#: A group's choices, from the smallest and slowest to the largest and quickest.
Front: TypeAlias = list[Choice]


def pareto_fronts(groups: Sequence[TableGroup], *, local_search: bool = True) -> list[Front]:
    """Returns each group's front. The local search is not needed to find the smallest choice."""
    budget = _LOCAL_SEARCH_BUDGET // len(groups) if local_search else 0
    return [_pareto_front(group, budget) for group in groups]


def least_bytes(fronts: Sequence[Front]) -> int:
    """The memory that the groups need if each takes its smallest choice."""
    return sum(front[0].cost.memory_bytes for front in fronts)


def quickest_within(fronts: Sequence[Front], budget_bytes: float) -> list[Choice]:
    """Returns one choice from each front. If no combination is within the budget, the smallest."""
    if sum(front[-1].cost.memory_bytes for front in fronts) <= budget_bytes:
        return [front[-1] for front in fronts]
    spare_bytes = max(budget_bytes - least_bytes(fronts), 0)
    # These describe the combinations so far: their memory above the least, and their time.
    extra_bytes = np.zeros(1)
    times = np.zeros(1)
    kept_by_front = []
    for front in fronts:
        smallest = front[0].cost.memory_bytes
        added_bytes = [choice.cost.memory_bytes - smallest for choice in front]
        extra_bytes = np.add.outer(extra_bytes, added_bytes).ravel()
        times = np.add.outer(times, [choice.cost.time_s for choice in front]).ravel()
        kept = _undominated(extra_bytes, times)
        kept = kept[extra_bytes[kept] <= spare_bytes]
        kept = kept[_evenly_spaced(len(kept) - 1, _KEPT_COMBINATIONS)]
        extra_bytes = extra_bytes[kept]
        times = times[kept]
        kept_by_front.append(kept)

    # The last combination is the quickest. Its position in each outer sum says which earlier
    # combination it extends, and by which choice.
    chosen = []
    combination = -1
    for front, kept in zip(reversed(fronts), reversed(kept_by_front), strict=True):
        combination, choice = divmod(int(kept[combination]), len(front))
        chosen.append(front[choice])
    return chosen[::-1]


def _options(table: TableWorkload) -> tuple[str, ...]:
    """The shardings that a table may get. The first wins a tie."""
    if table.sharding is not None:
        return (table.sharding,)
    if table.traits.is_elementwise:
        return "rows", "replicated", "table", "columns"
    return "rows", "replicated", "table"


def _pareto_front(group: TableGroup, budget: int) -> Front:
    """Prices some starting points, and then about `budget` neighbours of the best so far."""
    starts = dict.fromkeys(_starting_points(group.workloads))
    costs = {shardings: group.cost(shardings) for shardings in starts}
    explored: set[tuple[str, ...]] = set()
    while True:
        choices = [Choice(shardings, cost) for shardings, cost in costs.items()]
        memory = np.array([choice.cost.memory_bytes for choice in choices], float)
        times = np.array([choice.cost.time_s for choice in choices])
        front = [choices[index] for index in _undominated(memory, times)]
        unexplored = [choice.shardings for choice in front if choice.shardings not in explored]
        # Each table has up to three neighbours. If there are too many tables to try those, then no
        # single one matters, and the starting points are good enough.
        if not unexplored or budget < 3 * len(group.workloads):
            return front
        quickest = unexplored[-1]
        explored.add(quickest)
        for neighbour in _neighbours(quickest, group.workloads):
            if neighbour not in costs:
                costs[neighbour] = group.cost(neighbour)
                budget -= 1


def _neighbours(
    shardings: tuple[str, ...], tables: Sequence[TableWorkload]
) -> Iterator[tuple[str, ...]]:
    """Yields every choice that differs from `shardings` in at most one table."""
    for index, table in enumerate(tables):
        for option in _options(table):
            yield (*shardings[:index], option, *shardings[index + 1 :])


def _starting_points(tables: Sequence[TableWorkload]) -> Iterator[tuple[str, ...]]:
    """Yields choices that replicate the tables with the fewest rows per id, and split the rest."""
    free = [index for index, table in enumerate(tables) if table.sharding is None]
    free.sort(key=lambda index: tables[index].rows / max(tables[index].demand.ids, 1e-9))
    options = [_options(table) for table in tables]
    # In each of these, all tables that allow it are split in the same way.
    uniform = []
    for split in ("rows", "table", "columns"):
        shardings = [split if split in allowed else allowed[0] for allowed in options]
        uniform.append(np.array(shardings, object))
    for count in _evenly_spaced(len(free), _REPLICATED_SET_SIZES):
        for choice in uniform:
            choice[free[:count]] = "replicated"
            yield tuple(choice)


def _evenly_spaced(last: int, count: int) -> NDArray[np.int64]:
    """Returns up to `count` distinct integers from 0 to `last`, with both ends among them."""
    return np.unique(np.linspace(0, last, count).round().astype(np.int64))


def _undominated(memory: NDArray[np.float64], times: NDArray[np.float64]) -> NDArray[np.intp]:
    """Returns the positions of the points on the Pareto front, by rising memory."""
    order = np.lexsort((times, memory))
    quickest_so_far = np.minimum.accumulate(np.r_[np.inf, times[order][:-1]])
    return order[times[order] < quickest_so_far]
