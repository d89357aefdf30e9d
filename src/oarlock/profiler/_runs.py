"""Finds the operations among a trace's events, on each kind of device."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from oarlock.html.numbers import format_time
from oarlock.profiler import _cpu, _pytorch, _sites
from oarlock.profiler._hlo import Program, category_of
from oarlock.profiler._intervals import less_children, parents
from oarlock.profiler._sites import Runs, Site
from oarlock.profiler._trace import Ints, Label, Trace, Track

#: What reading a program that is damaged, or from a later XLA, may raise.
_UNREADABLE = DecodeError, LookupError, RecursionError, TypeError, ValueError


class Operations(NamedTuple):
    """All that ran on one host's devices."""

    trace: Trace
    sites: list[Site]
    runs: list[Runs]


def find(trace: Trace) -> Operations:
    finder = _Finder(trace)
    runs = finder.on_tpus() or finder.on_gpus() or finder.on_cpus() or finder.on_threads()
    return Operations(trace, list(finder.sites), runs)


class _Finder:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.sites: dict[Site, int] = {}
        self._programs: dict[str, Program | None] = {}
        self._known: dict[tuple[str | None, str], Site | None] = {}

    def on_tpus(self) -> list[Runs]:
        tracks = self._tracks(r".*/device:TPU:\d+$", r"XLA Ops$")
        return self._nested(tracks, self._numbers(tracks, self._from_hlo))

    def on_gpus(self) -> list[Runs]:
        trace = self._trace
        if trace.in_category("kernel").any():
            streams = self._tracks(r"/device:GPU:", "")
            self._leave_out(streams, trace.in_category("gpu_memcpy", "gpu_memset"))
            launched = _pytorch.kernels(trace, streams)
            return [Runs.of(t, np.array([self._number(s) for s in sites])) for t, sites in launched]
        streams = self._tracks(r".*/device:GPU:", r"(?i)stream #?\d")
        is_op, describe = trace.having("hlo_op"), self._from_hlo
        if not any(is_op[stream.label].any() for stream in streams):
            is_copy = trace.having("memcpy_details") | trace.having("memset_details")
            is_op, describe = ~is_copy, _from_kernel
        self._leave_out(streams, ~is_op)
        tracks = [kept for stream in streams if len((kept := stream.having(is_op)).label)]
        if describe is _from_kernel:
            numbers = self._numbers(tracks, describe)
        else:
            main = _main_kernels(trace, tracks)
            numbers = self._numbers(tracks, lambda label: self._from_part(label, main))
        return [Runs.of(track, numbers[track.label]) for track in tracks]

    def on_cpus(self) -> list[Runs]:
        # A launch on a GPU has the stat too, under the name of the driver's function.
        is_op = np.array([stats.get("hlo_op") == name for name, stats in self._trace.labels], bool)
        tracks = [track.having(is_op) for track in self._trace.tracks]
        numbers = self._numbers(tracks, self._from_hlo)
        return _cpu.runs(self._trace, tracks, numbers, list(self.sites))

    def on_threads(self) -> list[Runs]:
        """A trace from another program: PyTorch's operators if it has any, or else every event."""
        trace = self._trace
        if any(track.process.startswith("/host:") for track in trace.tracks):
            return []
        is_op = trace.in_category("cpu_op")
        tracks = [track.having(is_op) if is_op.any() else track for track in trace.tracks]
        return self._nested(tracks, self._numbers(tracks, _from_event))

    def _tracks(self, process: str, thread: str) -> list[Track]:
        tracks = self._trace.tracks
        return [t for t in tracks if re.match(process, t.process) and re.match(thread, t.thread)]

    def _leave_out(self, streams: Iterable[Track], is_left_out: NDArray[np.bool_]) -> None:
        if time := sum(int(stream.having(is_left_out).duration.sum()) for stream in streams):
            self._trace.notes.append(
                f"{format_time(time / 1e6)} of memory copies, and of kernels outside any program, "
                "are left out."
            )

    def _nested(self, tracks: Iterable[Track], numbers: Ints) -> list[Runs]:
        return [
            Runs.of(t, numbers[t.label], less_children(t.duration, parents(t.start, t.duration)))
            for t in tracks
            if len(t.label)
        ]

    def _number(self, site: Site) -> int:
        return self.sites.setdefault(site, len(self.sites))

    def _numbers(self, tracks: Iterable[Track], describe: Callable[[Label], Site]) -> Ints:
        """The number of each label's site, for the labels in some tracks."""
        numbers = np.full(len(self._trace.labels), -1)
        for track in tracks:
            for label in np.unique(track.label[numbers[track.label] < 0]).tolist():
                numbers[label] = self._number(describe(self._trace.labels[label]))
        return numbers

    def _from_part(self, label: Label, main: set[tuple[object, ...]]) -> Site:
        site = self._from_hlo(label)
        return site if (*_instruction(label), label.name) in main else site.without_work()

    def _from_hlo(self, label: Label) -> Site:
        program_id, module, name = _instruction(label)
        if (program_id, name) not in self._known:
            self._known[program_id, name] = self._look_up(program_id, name)
        site = self._known[program_id, name]
        if site is None:
            # TensorFlow's "name:type", which JAX writes with no type.
            scope = label.text("name") or (label.text("tf_op") or "").rpartition(":")[0]
            scope = scope if "/" in scope else ""
            category = category_of(label.text("hlo_category") or name.partition(".")[0])
            if category == "other":
                words = f"{label.text('hlo_category')} {name} {label.name}"
                category = _sites.category_of_kernel(words, scope)
            category = label.text("cat") or _sites.in_scope(category, scope)
            site = Site(name, category, module, program_id, scope or None, label.text("source"))
        # A TPU's compiler states its own counts, which allow for its layouts.
        flops, moved = label.integer("flops"), label.integer("bytes_accessed")
        if site.category == _sites.CONTROL_FLOW:
            return site._replace(flops=0, bytes=0)
        return site._replace(
            flops=label.integer("model_flops") or (site.flops if flops is None else flops),
            bytes=site.bytes if moved is None else moved,
        )

    def _look_up(self, program_id: str | None, name: str) -> Site | None:
        if program_id not in self._trace.programs:
            return None
        try:
            if program_id not in self._programs:
                self._programs[program_id] = Program(program_id, self._trace.programs[program_id])
            program = self._programs[program_id]
            return program.site(name) if program else None
        except _UNREADABLE:
            self._programs.setdefault(program_id, None)
            self._trace.notes.append(f"Part of the HLO of program {program_id} is unreadable.")
            return None


def _instruction(label: Label) -> tuple[str | None, str | None, str]:
    return label.text("program_id"), label.text("hlo_module"), label.text("hlo_op") or label.name


def _main_kernels(trace: Trace, tracks: Iterable[Track]) -> set[tuple[object, ...]]:
    times: dict[tuple[object, ...], collections.Counter[str]] = {}
    for label, time in _time_by_label(trace, tracks):
        times.setdefault(_instruction(label), collections.Counter())[label.name] += time
    return {(*instruction, kernels.most_common(1)[0][0]) for instruction, kernels in times.items()}


def _time_by_label(trace: Trace, tracks: Iterable[Track]) -> Iterator[tuple[Label, int]]:
    for track in tracks:
        times = np.bincount(track.label, track.duration)
        for label in np.unique(track.label).tolist():
            yield trace.labels[label], int(times[label])


def _from_kernel(label: Label) -> Site:
    named = label.text("name") or label.text("tf_op") or label.text("annotation") or ""
    # TensorFlow's "name:type#details#".
    scope = re.sub(r"(?<!:):\w*$", "", named.partition("#")[0] if named.endswith("#") else named)
    return Site(label.name, _sites.category_of_kernel(label.name, scope), scope=scope or None)


def _from_event(label: Label) -> Site:
    if label.stats.get("cat") == "cpu_op":
        return _pytorch.site(label.name, label, label.name)
    return Site(label.name, label.text("cat") or "other")
