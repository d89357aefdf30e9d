"""What would make a job fit: more devices, or leaner tables."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from oarlock.cost.plans import Remedy
from oarlock.embedding.planner._tables import Load


def fewest_devices(fits: Callable[[int], bool], start: int, most: int) -> int | None:
    """By bisection, between the last count that does not fit and the first doubling that does."""
    low, high = 0, start
    while not fits(high):
        if high >= most:
            return None
        low, high = high, min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def leaner_tables(
    loads: Sequence[Load], needs: Callable[[Sequence[Load]], int], devices: int, budget: int
) -> Iterator[Remedy]:
    """The changes after which a device `needs` no more than the budget, without needless pairs."""
    enough: list[set[str]] = []
    for count in range(1, len(_CHANGES) + 1):
        for names in itertools.combinations(_CHANGES, count):
            if any(found <= set(names) for found in enough):
                continue
            changed = list(loads)
            for name in names:
                changed = list(map(_CHANGES[name], changed))
            if (needed := needs(changed)) <= budget:
                enough.append(set(names))
                yield Remedy(" and ".join(names), devices, needed)


def _with_form(load: Load, **changes: int) -> Load:
    return dataclasses.replace(load, form=dataclasses.replace(load.form, **changes))  # type: ignore[arg-type]


def _row_wise(load: Load) -> Load:
    if not load.form.slots:
        return load
    # Its one value, and the stamps of l2.
    values = 1 + 2 * load.form.reads_slots
    return _with_form(load, slots=0, row_values=values, splits=False, sweeps=False)


_CHANGES: dict[str, Callable[[Load], Load]] = {
    "sharding left to the planner": lambda load: dataclasses.replace(load, sharding=None),
    "row-wise Adagrad": _row_wise,
    "16-bit tables": lambda load: _with_form(load, weight_bytes=2),
}
