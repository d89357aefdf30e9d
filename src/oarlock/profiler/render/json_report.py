"""A profile as JSON. Each key is the name of an attribute of the profile."""

from collections.abc import Iterable

from oarlock._base.types import JsonObject
from oarlock.profiler.analysis.results import JSON_VERSION, to_json
from oarlock.profiler.analysis.summary import Summary

_ATTRIBUTES = (
    "path",
    "device_name",
    "devices",
    "peaks",
    "total_self_time_us",
    "step_time_us",
    "matrix_utilization",
    "findings",
    "notes",
    "breakdown",
    "mean_step",
    "steps",
    "ops",
    "lines",
    "framework_ops",
    "by_category",
    "by_program",
)


def json_report(profile: Summary) -> JsonObject:
    """The version of the format, and all attributes."""
    return {"version": JSON_VERSION, **json_attributes(profile, _ATTRIBUTES)}


def json_attributes(profile: Summary, names: Iterable[str]) -> JsonObject:
    """Only the attributes with these names."""
    return {name: to_json(getattr(profile, name)) for name in names}
