"""Puts a profile's largest costs into words."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oarlock.html.numbers import format_share, format_time
from oarlock.profiler.analysis._clock import OTHER_COPIES, OTHER_KERNELS
from oarlock.profiler.analysis._totals import Totals
from oarlock.profiler.analysis.results import Group
from oarlock.profiler.analysis.sites import Site, shorten

_FINDING_COUNT = 3
#: A missing donation is so easy to fix that it is named from this share of the time, at any rank.
_MIN_DONATION_SHARE = 0.01
_MAX_NAMED_ARGUMENTS = 4
#: What to say of each part of the time in which the devices run no operation.
_OUTSIDE_OPERATIONS = {
    "input_wait": "The devices wait for input. Prepare batches faster, or further ahead.",
    "compilation": "The devices wait for compilation. If steps have run before, a shape or a "
    "static argument has changed.",
    "idle": "The devices are idle while the host does other work. The timeline shows what.",
    OTHER_COPIES: "The devices copy memory, to or from the host or between buffers, and compute "
    "nothing meanwhile. Keep arrays on the devices, or send them ahead of time.",
    OTHER_KERNELS: "The devices run kernels outside any program. The timeline shows which.",
}


class _Cost(NamedTuple):
    #: On the clock, averaged over the devices.
    time_us: float
    description: str


def findings(time_by_part: Mapping[str, float], totals: Totals) -> tuple[str, ...]:
    """Ranks source lines, needless copies and waits together, by their time on the clock.

    Args:
        time_by_part: The microseconds of each part that `Clock.split` gives, for the whole profile.
        totals: The operations' times.
    """
    whole_us = sum(time_by_part.values())
    costs = [_Cost(time_by_part[part], text) for part, text in _OUTSIDE_OPERATIONS.items()]
    # Operations may run side by side, so each gets its share of the time in which any runs.
    busy_us = whole_us - sum(cost.time_us for cost in costs)
    for group in totals.groups(_place)[:_FINDING_COUNT]:
        costs.append(_Cost(busy_us * group.share, _describe(group)))
    donations = _missing_donations(totals, busy_us)
    ranked = sorted(costs + donations, key=lambda cost: -cost.time_us)
    shown = [cost for cost in ranked[:_FINDING_COUNT] if cost.time_us]
    for cost in ranked[_FINDING_COUNT:]:
        if cost in donations and cost.time_us > _MIN_DONATION_SHARE * whole_us:
            shown.append(cost)
    return tuple(
        f"{format_share(time_us / whole_us)} of the time ({format_time(time_us)}): {text}"
        for time_us, text in shown
    )


def _missing_donations(totals: Totals, busy_us: float) -> list[_Cost]:
    """A cost for each program that copies arguments only because they are not donated."""
    copies_by_program = collections.defaultdict(list)
    for total in totals.by_site:
        if total.site.undonated_argument is not None and total.self_us > 0:
            copies_by_program[total.site.program].append(total)
    costs = []
    for program, copies in copies_by_program.items():
        share = sum(copy.self_us for copy in copies) / totals.self_time_us
        names = list(dict.fromkeys(f"`{copy.site.undonated_argument}`" for copy in copies))
        costs.append(_Cost(busy_us * share, _describe_donation(program or "A program", names)))
    return costs


def _describe_donation(program: str, arguments: Sequence[str]) -> str:
    """`arguments` come with the costliest first."""
    if len(arguments) == 1:
        return (
            f"{program} copies its argument {arguments[0]} in every call. To update it in place, "
            "donate it with `donate_argnums` of `jax.jit`."
        )
    listed = ", ".join(arguments[:_MAX_NAMED_ARGUMENTS])
    if len(arguments) > _MAX_NAMED_ARGUMENTS:
        listed += " and more"
    return (
        f"{program} copies its arguments {listed} in every call. To update them in place, "
        "donate them with `donate_argnums` of `jax.jit`."
    )


def _place(site: Site) -> str | None:
    """The place in the program that a site's time is charged to. None is ranked apart."""
    if site.part == "input_wait" or site.undonated_argument is not None:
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
