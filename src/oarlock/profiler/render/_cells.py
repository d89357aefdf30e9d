"""The wording and the figures that the terminal's report and the page have in common."""

from oarlock.html.numbers import UNKNOWN, format_amount, format_bytes, format_share, format_time
from oarlock.html.tables import Figure
from oarlock.profiler.analysis.results import Breakdown, Group, Op
from oarlock.profiler.analysis.sites import shorten
from oarlock.profiler.analysis.summary import Summary

FIGURE_TITLES = "Runs", "Total", "Self", "Share", "FLOPs", "Bytes", "Roofline"


def figures(group: Group) -> list[Figure]:
    """A row's cell under each of `FIGURE_TITLES`."""
    return [
        Figure(f"{group.occurrences:,}", group.occurrences),
        Figure(format_time(group.total_time_us), group.total_time_us),
        Figure(format_time(group.self_time_us), group.self_time_us),
        Figure(format_share(group.share), group.share, has_bar=True),
        Figure(format_amount(group.flops), group.flops),
        Figure(format_bytes(group.bytes_accessed), group.bytes_accessed),
        Figure(format_share(group.roofline_share), group.roofline_share),
    ]


def source_text(op: Op, width: int = 100) -> str:
    """An operation's source line, or else its scope. A tilde marks one that is a neighbour's."""
    place = op.source or op.scope
    if not place:
        return UNKNOWN
    return f"~{shorten(place, width)}" if op.is_inferred else shorten(place, width)


def devices_text(profile: Summary) -> str:
    """Such as "4 x TPU v6 Lite"."""
    return f"{len(profile.devices)} x {profile.device_name or 'process'}"


def titled_breakdowns(profile: Summary) -> dict[str, Breakdown]:
    """The breakdown of the whole profile, and that of the mean step if there are steps."""
    breakdowns = {"Whole profile": profile.breakdown}
    if profile.mean_step is not None:
        breakdowns["Mean step"] = profile.mean_step
    return breakdowns
