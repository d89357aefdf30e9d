"""`diff`, which says what got slower between two profiles."""

import collections
import re
from dataclasses import dataclass

from oarlock._base.remote import Location
from oarlock._base.types import JsonObject
from oarlock.profiler._profile import Profile, read
from oarlock.profiler.analysis.results import JSON_VERSION, Change, to_json
from oarlock.profiler.analysis.sites import Site
from oarlock.profiler.analysis.summary import site_totals
from oarlock.profiler.render.text import DEFAULT_TOP, diff_report


@dataclass(frozen=True, kw_only=True)
class Diff:
    """The difference between two profiles. `print(diff)` shows it as tables.

    Times are in microseconds and averaged over the devices, so that jobs of different sizes can be
    compared.

    Attributes:
        per_step: Whether the times are those of one step, which they are if both profiles have
            steps. Otherwise they are those of the whole profiles.
        parts: The time on the clock, named "all", and then each part of its breakdown.
        ops: The self time of each framework operation, from the most slowed to the most sped up.
    """

    per_step: bool
    parts: tuple[Change, ...]
    ops: tuple[Change, ...]

    def to_dict(self) -> JsonObject:
        """Returns every attribute under its own name, and "version", as `json.dumps` takes them."""
        fields = {name: to_json(value) for name, value in vars(self).items()}
        return {"version": JSON_VERSION, **fields}

    def to_text(self, top: int = DEFAULT_TOP) -> str:
        """Returns tables with the `top` operations that slowed most and that sped up most."""
        return diff_report(self.parts, self.ops, per_step=self.per_step, top=top)

    def __str__(self) -> str:
        return self.to_text()


def diff(before: Profile | Location, after: Profile | Location) -> Diff:
    """Compares two profiles, part by part and operation by operation.

    Operations are matched by their scopes, because line numbers and the compiler's names change
    with every edit.

    Args:
        before: A profile, or a path for `read`.
        after: Another.

    Returns:
        The changes. Printing them shows what got slower and what got faster.

    Raises:
        ValueError: A path holds no profile that can be read.

    Example:
        >>> import json, pathlib
        >>> import oarlock as ol
        >>> for name, duration_us in [("before.json", 20), ("after.json", 50)]:
        ...     event = {"ph": "X", "name": "sort", "ts": 0, "dur": duration_us}
        ...     _ = pathlib.Path(name).write_text(json.dumps([event]))
        >>> slowest = ol.profiler.diff("before.json", "after.json").ops[0]
        >>> slowest.name, slowest.change_us
        ('sort', 30.0)
    """
    old = before if isinstance(before, Profile) else read(before)
    new = after if isinstance(after, Profile) else read(after)
    per_step = _has_steps(old) and _has_steps(new)

    old_parts = _time_by_part(old, per_step)
    new_parts = _time_by_part(new, per_step)
    parts = [_change(name, old_parts[name], new_parts[name]) for name in old_parts]

    old_times = _time_by_name(old, per_step)
    new_times = _time_by_name(new, per_step)
    sources = _source_by_name(old) | _source_by_name(new)
    ops = [
        _change(name, old_times.get(name, 0.0), new_times.get(name, 0.0), source)
        for name, source in sources.items()
    ]
    ops.sort(key=lambda change: -(change.change_us or 0))
    return Diff(per_step=per_step, parts=tuple(parts), ops=tuple(ops))


def _has_steps(profile: Profile) -> bool:
    """Whether every host has steps. `profile.steps` would tell only of the first."""
    return profile.ops[0].time_per_step_us is not None


def _time_by_part(profile: Profile, per_step: bool) -> dict[str, float | None]:
    breakdown = profile.breakdown
    if per_step and profile.mean_step is not None:
        breakdown = profile.mean_step
    return {"all": breakdown.time_us, **breakdown.parts}


def _stable_name(site: Site) -> str:
    """A name that survives edits: the scope, or else the compiler's name without its number."""
    return site.scope or re.sub(r"\.\d+$", "", site.name)


def _time_by_name(profile: Profile, per_step: bool) -> dict[str, float]:
    times: dict[str, float] = collections.defaultdict(float)
    for total in site_totals(profile):
        time_us = total.per_step_us if per_step else total.self_us
        times[_stable_name(total.site)] += time_us / len(profile.devices)
    return times


def _source_by_name(profile: Profile) -> dict[str, str | None]:
    """For each name, the source line of the costliest operation that has that name."""
    sources: dict[str, str | None] = {}
    for total in site_totals(profile):
        sources.setdefault(_stable_name(total.site), total.site.source)
    return sources


def _change(
    name: str, before_us: float | None, after_us: float | None, source: str | None = None
) -> Change:
    change_us = None if before_us is None or after_us is None else after_us - before_us
    return Change(
        name=name, source=source, before_us=before_us, after_us=after_us, change_us=change_us
    )
