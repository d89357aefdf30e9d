"""Traces as TensorBoard's summaries."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from oarlock._base.files import naming
from oarlock._base.remote import uploading
from oarlock.tracer._results import Trace

_BINS = 30


def write_tensorboard(traces: Iterable[Trace], folder: str | os.PathLike[str]) -> None:
    """Add events to `folder`: statistics as scalars, and tensors whole and as histograms."""
    with uploading(folder) as local, contextlib.closing(Events(local)) as events:
        for trace in traces:
            events.add(trace)


class Events:
    def __init__(self, folder: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(f"{folder.absolute()}/events", f".{time.time_ns()}")

    def add(self, trace: Trace) -> None:
        from tensorboardX.proto.event_pb2 import Event

        summary = {"value": list(_summaries(trace))}
        with naming(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=trace.step, summary=summary))
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _summaries(trace: Trace) -> Iterator[dict[str, Any]]:
    from tensorboardX.summary import make_histogram

    for name, row in trace.stats.items():
        for statistic, numbers in row.items():
            for shard, number in enumerate(np.ravel(numbers).tolist()):
                tag = f"{statistic}/{name}" + f"/shard{shard}" * (np.size(numbers) > 1)
                yield {"tag": tag, "simple_value": number}
    for name, array in trace.values.items():
        numbers = (np.abs(array) if np.iscomplexobj(array) else array).astype("<f8")
        shape = {"dim": [{"size": size} for size in array.shape]}
        tensor = {"dtype": "DT_DOUBLE", "tensor_shape": shape, "tensor_content": numbers.tobytes()}
        yield {"tag": f"tensor/{name}", "tensor": tensor}
        if (finite := numbers[np.isfinite(numbers)]).size:
            yield {"tag": f"histogram/{name}", "histo": make_histogram(finite, _BINS)}
