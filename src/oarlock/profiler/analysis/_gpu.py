"""Finds the operations on GPUs, where each event of a stream is a kernel or a memory copy.

The operations are the same as XProf's, so that the totals agree. If the kernels belong to HLO
instructions, an operation is an instruction. Otherwise it is a kernel. The rest of what a GPU does
is in no table of operations, but it is not idle time either, so the breakdown counts it.
"""

import collections
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from oarlock.html.numbers import format_time
from oarlock.profiler.analysis import _pytorch
from oarlock.profiler.analysis._program_index import InstructionId
from oarlock.profiler.analysis._runs import OtherWork, Runs
from oarlock.profiler.analysis._site_index import SiteIndex
from oarlock.profiler.analysis.sites import MEMORY_COPY_NAME, Site, category_of_kernel
from oarlock.profiler.formats.trace import PS_PER_US, Label, Mask, Trace, Track

#: PyTorch's categories for events on a stream that mark a wait or a scope, and are no work.
_MARKER_CATEGORIES = "cuda_sync", "gpu_user_annotation"


def find_runs(trace: Trace, index: SiteIndex) -> list[Runs]:
    """The runs on each stream that has any operations."""
    streams = _streams(trace)
    if not streams:
        return []
    tracks = _select(streams, _operation_labels(trace, streams))
    if _is_from_pytorch(trace):
        return _pytorch.find_kernel_runs(trace, tracks, index)
    if _has_instructions(trace, streams):
        return _instruction_runs(trace, tracks, index)
    site_of_label = index.add_labels(tracks, _describe_kernel)
    return [Runs.flat(track, site_of_label[track.label]) for track in tracks]


def find_other_work(trace: Trace, devices: Collection[str]) -> OtherWork:
    """What GPUs did besides operations. The trace's notes get its time.

    Args:
        trace: The host's events.
        devices: Those that ran operations. Any other would only lower the average of the devices.
    """
    streams = _streams(trace)
    if not streams:
        return OtherWork(copies=[], kernels=[])
    is_other = ~_operation_labels(trace, streams) & ~trace.labels_in_category(*_MARKER_CATEGORIES)
    is_copy = _copy_labels(trace) | trace.labels_named(MEMORY_COPY_NAME)
    counted = [stream for stream in streams if stream.process in devices]
    work = OtherWork(
        copies=_select(counted, is_other & is_copy), kernels=_select(counted, is_other & ~is_copy)
    )
    _note_time(trace, work.copies, "of memory copies count as copies, but not as operations")
    _note_time(
        trace,
        work.kernels,
        "of kernels outside any program count as compute, but not as operations",
    )
    uncounted = [stream for stream in streams if stream.process not in devices]
    _note_time(trace, _select(uncounted, is_other), "on GPUs that ran no operation are left out")
    return work


def _is_from_pytorch(trace: Trace) -> bool:
    return bool(trace.labels_in_category("kernel").any())


def _has_instructions(trace: Trace, streams: Iterable[Track]) -> bool:
    is_instruction = trace.labels_with("hlo_op")
    return any(is_instruction[stream.label].any() for stream in streams)


def _streams(trace: Trace) -> list[Track]:
    """The GPUs' streams, without the tracks that XLA's tools derive from them."""
    tracks = trace.tracks_named(r".*/device:GPU:")
    if tracks and _is_from_pytorch(trace):
        return tracks
    return [track for track in tracks if re.match(r"(?i)stream #?\d", track.thread)]


def _operation_labels(trace: Trace, streams: Iterable[Track]) -> Mask:
    """Which labels are those of operations, if they are on a stream."""
    if _is_from_pytorch(trace):
        return trace.labels_in_category("kernel")
    if _has_instructions(trace, streams):
        return trace.labels_with("hlo_op")
    return ~_copy_labels(trace) & ~trace.labels_in_category(*_MARKER_CATEGORIES)


def _copy_labels(trace: Trace) -> Mask:
    """Which labels the file marks as a memcpy or a memset."""
    from_xla = trace.labels_with("memcpy_details") | trace.labels_with("memset_details")
    return from_xla | trace.labels_in_category("gpu_memcpy", "gpu_memset")


def _select(streams: Iterable[Track], labels: Mask) -> list[Track]:
    """The events with some labels, on each stream that has any."""
    selected = (stream.select(labels) for stream in streams)
    return [track for track in selected if not track.is_empty]


def _note_time(trace: Trace, tracks: Iterable[Track], rest_of_sentence: str) -> None:
    time = sum(int(track.duration.sum()) for track in tracks)
    if time:
        trace.notes.append(f"{format_time(time / PS_PER_US)} {rest_of_sentence}.")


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
