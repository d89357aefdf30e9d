"""Ties PyTorch's kernels to the operators and annotations that launched them."""

import re
from collections.abc import Iterator, Sequence

from oarlock.cost.rules import Tensor, work
from oarlock.profiler._intervals import parents
from oarlock.profiler._sites import Site, category_of_kernel
from oarlock.profiler._trace import Label, Trace, Track

STEP = re.compile(r"ProfilerStep#(\d{1,18})$")
_DTYPES = {"float": "f32", "double": "f64", "c10::Half": "f16", "c10::BFloat16": "bf16"}
_NO_CALLER = None, None, None


def kernels(trace: Trace, streams: Sequence[Track]) -> Iterator[tuple[Track, list[Site]]]:
    """Each stream's kernels, and the site of each."""
    callers = _callers(trace)
    is_kernel = trace.in_category("kernel")
    known: dict[tuple[object, ...], Site] = {}
    for stream in streams:
        track = stream.having(is_kernel)
        launches = [callers.get(link, _NO_CALLER) for link in track.link.tolist()]
        longest = {launches[i][2]: i for i in track.duration.argsort(kind="stable").tolist()}
        sites = []
        for i, label in enumerate(track.label.tolist()):
            scope, operator, call = launches[i]
            if (key := (label, operator, scope, longest[call] == i)) not in known:
                caller = None if operator is None else trace.labels[operator]
                found = site(trace.labels[label].name, caller, scope)
                known[key] = found if longest[call] == i else found.without_work()
            sites.append(known[key])
        if sites:
            yield track, sites


def site(name: str, operator: Label | None, scope: str | None) -> Site:
    found = Site(name, category_of_kernel(name, scope), scope=scope)
    shapes: Sequence[tuple[int, ...]] = operator.stats.get("shapes", ()) if operator else ()
    dtype = operator and _DTYPES.get(operator.stats.get("dtype", ""))
    if not dtype or len(shapes) != 2 or min(map(len, shapes)) < 2:
        return found
    result = Tensor((*shapes[0][:-1], shapes[1][-1]), dtype)
    done = work("dot", [Tensor(shape, dtype) for shape in shapes], [result], shapes[0][-1])
    return found._replace(flops=done.flops, bytes=done.bytes, dtype=dtype)


def _callers(trace: Trace) -> dict[int, tuple[str | None, int | None, object]]:
    """By a launch's link: its scope, the label of the event around it, and that event's place."""
    is_wanted = trace.in_category("cpu_op", "user_annotation", "cuda_runtime") & ~trace.named(STEP)
    callers: dict[int, tuple[str | None, int | None, object]] = {}
    for number, whole in enumerate(trace.tracks):
        track = whole.having(is_wanted)
        labels, around = track.label.tolist(), parents(track.start, track.duration).tolist()
        for parent, link in zip(around, track.link.tolist(), strict=True):
            if link >= 0 and parent >= 0:
                names, outer = list[str](), parent
                while outer >= 0 and len(names) < 32:
                    names.insert(0, trace.labels[labels[outer]].name)
                    outer = around[outer]
                callers[link] = "/".join(names), labels[parent], (number, parent)
    return callers
