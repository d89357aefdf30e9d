"""The old path of `render.page`. Delete it once a run's report calls `summary_sections`."""

from oarlock.profiler.render import page

_breakdown = page._breakdown_charts
_groups = page._groups_section
_timeline = page.timeline_section  # type: ignore[attr-defined]
