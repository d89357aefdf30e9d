"""What got slower between two profiles."""

import collections
import re
from dataclasses import dataclass
from typing import Any

from oarlock._base.checks import printable
from oarlock._base.remote import Location
from oarlock.html.numbers import UNKNOWN, format_time
from oarlock.profiler._findings import short
from oarlock.profiler._profile import JSON_VERSION, Profile, plain, read
from oarlock.profiler._text import table


@dataclass(frozen=True, kw_only=True)
class Change:
    """An operation that one profile lacks took no time there. A part may be unknown."""

    name: str
    source: str | None = None
    before_us: float | None
    after_us: float | None
    change_us: float | None


@dataclass(frozen=True, kw_only=True)
class Diff:
    """Times are of one step if `per_step`, and otherwise of the whole profiles.

    They are averaged over the devices, so that jobs of different sizes compare.

    Attributes:
        parts: The time on the clock, and then its breakdown.
        ops: Self time by framework operation, from the most slowed to the most sped up.
    """

    per_step: bool
    parts: tuple[Change, ...]
    ops: tuple[Change, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"version": JSON_VERSION} | {name: plain(v) for name, v in vars(self).items()}

    def __str__(self) -> str:
        return self._text(10)

    def _text(self, top: int) -> str:
        columns = "Before", "After", "Change", ""
        title = "Mean step" if self.per_step else "Whole profile"
        sections = [table([title, *columns], [[c.name, *_figures(c)] for c in self.parts])]
        if not self.per_step:
            sections[0].append("Without steps in both, this assumes that they did the same work.")
        for title, sign in ("Slower", 1), ("Faster", -1):
            changes = [c for c in self.ops[::sign] if (c.change_us or 0) * sign > 0][:top]
            rows = [[c.name, short(c.source or UNKNOWN), *_figures(c)] for c in changes]
            lines = table([title, "Source", *columns], rows, texts=2)
            sections.append(lines if rows else [f"Nothing got {title.lower()}."])
        return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def diff(before: Profile | Location, after: Profile | Location) -> Diff:
    """Compare two profiles, or the paths of two.

    Operations are matched by their scopes, as the compiler's names and the line numbers change
    with every edit.
    """
    old, new = (p if isinstance(p, Profile) else read(p) for p in (before, after))
    per_step = all(profile.ops[0].time_per_step_us is not None for profile in (old, new))
    breakdowns = [p.mean_step if per_step and p.mean_step else p.breakdown for p in (old, new)]
    a, b = ({"all": each.time_us} | each.parts for each in breakdowns)
    parts = tuple(_change(name, None, a[name], b[name]) for name in a)

    times = [collections.defaultdict[str, float](float) for _ in range(2)]
    slowest: list[dict[str, str | None]] = [{}, {}]
    for profile, own, sources in zip((old, new), times, slowest, strict=True):
        for total in profile._totals.all:
            name = total.site.scope or re.sub(r"\.\d+$", "", total.site.name)
            own[name] += (total.per_step_us if per_step else total.self_us) / len(profile.devices)
            sources.setdefault(name, total.site.source)
    sources = slowest[0] | slowest[1]
    ops = [_change(name, line, times[0][name], times[1][name]) for name, line in sources.items()]
    ops.sort(key=lambda change: -(change.change_us or 0))
    return Diff(per_step=per_step, parts=parts, ops=tuple(ops))


def _change(name: str, source: str | None, before: float | None, after: float | None) -> Change:
    change = None if before is None or after is None else after - before
    return Change(name=name, source=source, before_us=before, after_us=after, change_us=change)


def _figures(change: Change) -> list[str]:
    times = [format_time(change.before_us), format_time(change.after_us)]
    if not change.change_us:
        return [*times, UNKNOWN if change.change_us is None else "0", ""]
    ratio = f"{change.change_us / change.before_us:+.0%}" if change.before_us else "new"
    return [*times, "-+"[change.change_us > 0] + format_time(abs(change.change_us)), ratio]
