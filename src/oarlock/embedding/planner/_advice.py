"""Finds what would make a job fit: more devices, or smaller tables."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from oarlock.cost.plans import Remedy
from oarlock.embedding.planner._workload import STAMP_VALUES, TableWorkload


def fewest_devices(fits: Callable[[int], bool], start: int, most: int) -> int | None:
    """Returns the smallest number of devices that `fits`, or None if `most` are too few.

    It doubles `start` until that fits, and then bisects.
    """
    too_few = 0
    enough = start
    while not fits(enough):
        if enough >= most:
            return None
        too_few = enough
        enough = min(2 * enough, most)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if fits(middle):
            enough = middle
        else:
            too_few = middle
    return enough


def smaller_tables(
    workloads: Sequence[TableWorkload],
    needed_bytes: Callable[[Sequence[TableWorkload]], int],
    devices: int,
    budget_bytes: int,
) -> Iterator[Remedy]:
    """Yields each set of changes to the tables after which they fit, if no part of it is enough.

    Args:
        workloads: The tables as they are.
        needed_bytes: Gives the memory that a device needs for some tables.
        devices: How many there are, for the remedy to state.
        budget_bytes: What each may use.
    """
    sufficient: list[set[str]] = []
    for count in range(1, len(_CHANGES) + 1):
        for names in itertools.combinations(_CHANGES, count):
            if any(found <= set(names) for found in sufficient):
                continue
            changed = list(workloads)
            for name in names:
                changed = [_CHANGES[name](table) for table in changed]
            needed = needed_bytes(changed)
            if needed <= budget_bytes:
                sufficient.append(set(names))
                yield Remedy(" and ".join(names), devices, needed)


def _with_any_sharding(table: TableWorkload) -> TableWorkload:
    return dataclasses.replace(table, sharding=None)


def _with_rowwise_adagrad(table: TableWorkload) -> TableWorkload:
    if not table.traits.full_slots:
        return table
    traits = dataclasses.replace(
        table.traits,
        full_slots=0,
        per_row_values=1 + (STAMP_VALUES if table.traits.has_l2 else 0),
        is_elementwise=False,
        updates_idle_rows=False,
    )
    return dataclasses.replace(table, traits=traits)


def _with_16_bit_weights(table: TableWorkload) -> TableWorkload:
    return dataclasses.replace(table, traits=dataclasses.replace(table.traits, weight_bytes=2))


#: By the words that complete "It fits with ...".
_CHANGES: dict[str, Callable[[TableWorkload], TableWorkload]] = {
    "sharding left to the planner": _with_any_sharding,
    "row-wise Adagrad": _with_rowwise_adagrad,
    "16-bit tables": _with_16_bit_weights,
}
