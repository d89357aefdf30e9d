"""Finds the operations on GPUs, where each event of a stream is a kernel or a memory copy.

The operations are the same as XProf's, so that the totals agree. If the kernels belong to HLO
instructions, an operation is an instruction. Otherwise it is a kernel.
"""

import collections
import re
from collections.abc import Iterable, Sequence

import numpy as np

from oarlock.html.numbers import format_time
from oarlock.profiler.analysis import _pytorch
from oarlock.profiler.analysis._runs import Runs
from oarlock.profiler.analysis._site_index import InstructionId, SiteIndex
from oarlock.profiler.analysis.sites import Site, category_of_kernel
from oarlock.profiler.formats.trace import PS_PER_US, Label, Mask, Trace, Track


def find_runs(trace: Trace, index: SiteIndex) -> list[Runs]:
    """The runs on each stream that has any operations."""
    if trace.labels_in_category("kernel").any():
        streams = trace.tracks_named(r"/device:GPU:")
        _note_left_out(trace, streams, trace.labels_in_category("gpu_memcpy", "gpu_memset"))
        return _pytorch.find_kernel_runs(trace, streams, index)

    streams = trace.tracks_named(r".*/device:GPU:", r"(?i)stream #?\d")
    is_instruction = trace.labels_with("hlo_op")
    if any(is_instruction[stream.label].any() for stream in streams):
        _note_left_out(trace, streams, ~is_instruction)
        return _instruction_runs(trace, _select(streams, is_instruction), index)

    is_copy = trace.labels_with("memcpy_details") | trace.labels_with("memset_details")
    _note_left_out(trace, streams, is_copy)
    kernels = _select(streams, ~is_copy)
    site_of_label = index.add_labels(kernels, _describe_kernel)
    return [Runs.flat(track, site_of_label[track.label]) for track in kernels]


def _select(streams: Iterable[Track], labels: Mask) -> list[Track]:
    """The events with some labels, on each stream that has any."""
    selected = (stream.select(labels) for stream in streams)
    return [track for track in selected if not track.is_empty]


def _note_left_out(trace: Trace, streams: Iterable[Track], labels: Mask) -> None:
    time = sum(int(track.duration.sum()) for track in _select(streams, labels))
    if time:
        trace.notes.append(
            f"{format_time(time / PS_PER_US)} of memory copies, and of kernels outside any "
            "program, are left out."
        )


def _instruction_runs(trace: Trace, tracks: Sequence[Track], index: SiteIndex) -> list[Runs]:
    """An instruction may launch several kernels. Each is a run, but only one carries the work."""
    main_kernels = _main_kernels(trace, tracks)

    def describe(label: Label) -> Site:
        site = index.describe_instruction(label)
        is_main = main_kernels[InstructionId.of(label)] == label.name
        return site if is_main else site.as_helper_kernel()

    site_of_label = index.add_labels(tracks, describe)
    return [Runs.flat(track, site_of_label[track.label]) for track in tracks]


def _main_kernels(trace: Trace, tracks: Iterable[Track]) -> dict[InstructionId, str]:
    """For each instruction, the name of the kernel that takes most of its time."""
    times: dict[InstructionId, collections.Counter[str]]
    times = collections.defaultdict(collections.Counter)
    for track in tracks:
        time_by_label = np.bincount(track.label, track.duration)
        for label_index in np.unique(track.label).tolist():
            label = trace.labels[label_index]
            times[InstructionId.of(label)][label.name] += int(time_by_label[label_index])
    return {instruction: kernels.most_common(1)[0][0] for instruction, kernels in times.items()}


def _describe_kernel(label: Label) -> Site:
    """Describes a kernel that belongs to no HLO instruction, such as one of TensorFlow's."""
    # TensorFlow names the operation that launched it as "name:type#details#".
    annotation = label.text("name") or label.text("tf_op") or label.text("annotation") or ""
    if annotation.endswith("#"):
        annotation = annotation.partition("#")[0]
    scope = re.sub(r"(?<!:):\w*$", "", annotation)
    return Site(label.name, category_of_kernel(label.name, scope), scope=scope or None)
