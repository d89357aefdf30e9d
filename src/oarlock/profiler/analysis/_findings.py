"""Puts a profile's largest costs into words."""

from typing import NamedTuple

from oarlock.html.numbers import format_share, format_time
from oarlock.profiler.analysis._totals import Totals
from oarlock.profiler.analysis.results import Breakdown, Group
from oarlock.profiler.analysis.sites import Site, shorten

_FINDING_COUNT = 3
#: What to say of each part of a breakdown in which the devices run no operation.
_WAITS = {
    "input wait": "The devices wait for input. Prepare batches faster, or further ahead.",
    "compilation": "The devices wait for compilation. If steps have run before, a shape or a "
    "static argument has changed.",
    "idle": "The devices are idle while the host does other work. The timeline shows what.",
}


class _Cost(NamedTuple):
    #: On the clock, averaged over the devices.
    time_us: float
    description: str


def findings(breakdown: Breakdown, totals: Totals) -> tuple[str, ...]:
    """Ranks the program's source lines and its waits together, by their time on the clock."""
    costs = [_Cost(breakdown.parts[name] or 0.0, text) for name, text in _WAITS.items()]
    # Operations may run side by side, so each gets its share of the time in which any runs.
    busy_us = breakdown.time_us - sum(cost.time_us for cost in costs)
    for group in totals.groups(_place)[:_FINDING_COUNT]:
        costs.append(_Cost(busy_us * group.share, _describe(group)))
    ranked = sorted((cost for cost in costs if cost.time_us), key=lambda cost: -cost.time_us)
    return tuple(
        f"{format_share(time_us / breakdown.time_us)} of the time ({format_time(time_us)}): {text}"
        for time_us, text in ranked[:_FINDING_COUNT]
    )


def _place(site: Site) -> str | None:
    """The place in the program that a site's time is charged to, or None if it is a wait."""
    if site.part == "input_wait":
        return None
    scope = site.scope or ""
    if not site.program:
        # Frameworks other than JAX give each call a scope of its own, so only its kind is kept.
        scope = scope.rpartition("/")[2]
    return site.source or scope or site.name


def _describe(group: Group) -> str:
    text = f"{shorten(group.name)}, mostly {group.category}"
    if group.roofline_share is not None:
        text += f", at {format_share(group.roofline_share)} of the hardware's limit"
    return f"{text}."
