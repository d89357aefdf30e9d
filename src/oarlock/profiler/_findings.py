"""The largest costs, in words."""

import re

from oarlock.html.numbers import format_share, format_time
from oarlock.profiler._results import Breakdown, Group
from oarlock.profiler._sites import Site
from oarlock.profiler._totals import Totals

_WAITS = {
    "input wait": "The devices wait for input. Prepare batches faster, or further ahead.",
    "compilation": "The devices wait for compilation. If steps have run before, a shape or a "
    "static argument has changed.",
    "idle": "The devices are idle while the host does other work. The timeline shows what.",
}


def findings(breakdown: Breakdown, totals: Totals) -> tuple[str, ...]:
    """Lines of the program and waits, ranked together by their share of the time on the clock."""
    parts = breakdown.parts
    costs = [(parts[name] or 0.0, words) for name, words in _WAITS.items()]
    busy = breakdown.time_us - sum(time for time, _ in costs)
    running = totals.groups(_place)
    costs += [(busy * group.share, _describe(group)) for group in running[:3]]
    costs = sorted((cost for cost in costs if cost[0]), key=lambda cost: -cost[0])[:3]
    return tuple(
        f"{format_share(time / breakdown.time_us)} of the time ({format_time(time)}): {words}"
        for time, words in costs
    )


def short(name: str, width: int = 100) -> str:
    """A source line without its outer folders, a scope's end, or the start of a kernel's name."""
    if re.search(r":\d+$", name):
        *folders, name = name.split("/")[-2:]
        name = min("/".join([*folders, name]), name, key=lambda text: len(text) > min(width, 40))
    if len(name) <= width:
        return name
    return f"…{name[1 - width :]}" if "/" in name else f"{name[: width - 1]}…"


def _place(site: Site) -> str | None:
    if site.part == "input_wait":
        return None
    # Other frameworks name each call apart, so theirs go by the kind of call.
    scope = site.scope if site.program else (site.scope or "").rpartition("/")[2]
    return site.source or scope or site.name


def _describe(group: Group) -> str:
    words = f"{short(group.name)}, mostly {group.category}"
    if group.roofline_share is not None:
        words += f", at {format_share(group.roofline_share)} of the hardware's limit"
    return f"{words}."
