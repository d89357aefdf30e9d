"""Ties the kernels in PyTorch's traces to the operators and annotations that launched them.

A kernel on a GPU shares its link with the launch on the host. The events around that launch, such
as "forward" and "aten::addmm", make up the kernel's scope.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.cost.rules import Tensor, work
from oarlock.profiler.analysis._runs import Runs
from oarlock.profiler.analysis._site_index import SiteIndex
from oarlock.profiler.analysis.intervals import parents
from oarlock.profiler.analysis.sites import MAX_SCOPE_DEPTH, Site, category_of_kernel
from oarlock.profiler.formats.trace import Label, Trace, Track

#: The name of the event with which PyTorch marks a step. The group is the step's number.
STEP_NAME = re.compile(r"ProfilerStep#(\d{1,18})$")
_DTYPES = {"float": "f32", "double": "f64", "c10::Half": "f16", "c10::BFloat16": "bf16"}


class _Caller(NamedTuple):
    """The event that is directly around a launch. Each field is None if there is no such event.

    Attributes:
        scope: The names of that event and of those around it, joined by slashes.
        label: The index of its label.
        call_id: A pair that is equal for the launches within one and the same event.
    """

    scope: str | None = None
    label: int | None = None
    call_id: tuple[int, int] | None = None


_NO_CALLER = _Caller()


def find_kernel_runs(trace: Trace, tracks: Sequence[Track], index: SiteIndex) -> list[Runs]:
    """The runs for some tracks, each of which has the kernels of one stream."""
    caller_by_link = _callers(trace)
    known_sites: dict[tuple[int, int | None, str | None, bool], int] = {}

    def site_index(label: int, caller: _Caller, is_main: bool) -> int:
        key = label, caller.label, caller.scope, is_main
        if key not in known_sites:
            operator = None if caller.label is None else trace.labels[caller.label]
            site = describe(trace.labels[label].name, operator, caller.scope)
            known_sites[key] = index.add(site if is_main else site.as_helper_kernel())
        return known_sites[key]

    runs = []
    for kernels in tracks:
        callers = [caller_by_link.get(link, _NO_CALLER) for link in kernels.link.tolist()]
        # A call may launch several kernels, and its work is counted with the longest of them.
        shortest_first = kernels.duration.argsort(kind="stable").tolist()
        longest_of_call = {callers[i].call_id: i for i in shortest_first}
        sites = [
            site_index(label, callers[i], is_main=longest_of_call[callers[i].call_id] == i)
            for i, label in enumerate(kernels.label.tolist())
        ]
        runs.append(Runs.flat(kernels, np.array(sites)))
    return runs


def describe(name: str, operator: Label | None, scope: str | None) -> Site:
    """The site of a kernel or an operator, with its work if it is a product of recorded shapes."""
    site = Site(name, category_of_kernel(name, scope), scope=scope)
    if operator is None:
        return site
    dtype = _DTYPES.get(operator.text("dtype") or "")
    shapes = operator.stats.get("shapes")
    if dtype is None or not isinstance(shapes, tuple) or len(shapes) != 2:
        return site
    left, right = shapes
    if len(left) < 2 or len(right) < 2:
        return site
    result = Tensor((*left[:-1], right[-1]), dtype)
    product = work("dot", [Tensor(left, dtype), Tensor(right, dtype)], [result], left[-1])
    return site._replace(flops=product.flops, bytes=product.bytes, dtype=dtype)


def _callers(trace: Trace) -> dict[int, _Caller]:
    """The caller of each launch on the host, by the launch's link."""
    is_call = trace.labels_in_category("cpu_op", "user_annotation", "cuda_runtime")
    # A step's mark would give each step's kernels a scope of their own.
    is_call &= ~trace.labels_named(STEP_NAME)
    callers = {}
    for track_index, track in enumerate(trace.tracks):
        calls = track.select(is_call)
        labels = calls.label.tolist()
        parent_of = parents(calls.start, calls.duration).tolist()
        for parent, link in zip(parent_of, calls.link.tolist(), strict=True):
            if link < 0 or parent < 0:
                continue
            names: list[str] = []
            outer = parent
            while outer >= 0 and len(names) < MAX_SCOPE_DEPTH:
                names.append(trace.labels[labels[outer]].name)
                outer = parent_of[outer]
            scope = "/".join(reversed(names))
            callers[link] = _Caller(scope, labels[parent], call_id=(track_index, parent))
    return callers
