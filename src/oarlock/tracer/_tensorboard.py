"""Writes traces as TensorBoard summaries. tensorboardX does the encoding and the framing."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from oarlock._base.files import naming
from oarlock._base.remote import uploading
from oarlock.tracer._trace import Trace

_HISTOGRAM_BINS = 30


def write_tensorboard(traces: Iterable[Trace], folder: str | os.PathLike[str]) -> None:
    """Adds an event file to a folder, for TensorBoard to show each trace at its `step`.

    A statistic becomes the scalar "STATISTIC/NAME", followed by "/shard0" and so on if it was taken
    by shard. Recorded elements become "tensor/NAME", and the finite ones "histogram/NAME".

    Args:
        traces: The traces, in any mode.
        folder: A local folder, which is made if need be, or the URL of one in an object store.

    Raises:
        OSError: If the folder cannot be written.

    Example:
        >>> import os
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> traced = ol.tracer.trace(jnp.tanh, "norm")
        >>> traces = [traced(jnp.full(3, x))[1] for x in (0.5, 2.0)]
        >>> ol.tracer.write_tensorboard(traces, "logs")
        >>> os.listdir("logs")
        ['events.out.tfevents...']
    """
    with uploading(folder) as local, contextlib.closing(EventFile(local)) as events:
        for trace in traces:
            events.add(trace)


class EventFile:
    """A new TensorBoard event file in a local folder."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        # The suffix keeps apart the files that are made within one second.
        self._writer = EventsWriter(f"{folder.absolute()}/events", f".{time.time_ns()}")

    def add(self, trace: Trace) -> None:
        """Appends a trace as one event, and flushes the file."""
        from tensorboardX.proto.event_pb2 import Event

        summary = {"value": [*_scalars(trace), *_tensors_and_histograms(trace)]}
        with naming(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=trace.step, summary=summary))
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _scalars(trace: Trace) -> Iterator[dict[str, object]]:
    """Yields the fields of a `Summary.Value` for each statistic."""
    for name, statistics in trace.stats.items():
        for statistic, value in statistics.items():
            by_shard = np.ravel(value).tolist()
            for shard, number in enumerate(by_shard):
                suffix = f"/shard{shard}" if len(by_shard) > 1 else ""
                yield {"tag": f"{statistic}/{name}{suffix}", "simple_value": number}


def _tensors_and_histograms(trace: Trace) -> Iterator[dict[str, object]]:
    """Yields the fields of a `Summary.Value` for each recorded tensor, and for its histogram."""
    from tensorboardX.summary import make_histogram

    for name, array in trace.values.items():
        numbers = (np.abs(array) if np.iscomplexobj(array) else array).astype("<f8")
        shape = {"dim": [{"size": size} for size in array.shape]}
        tensor = {"dtype": "DT_DOUBLE", "tensor_shape": shape, "tensor_content": numbers.tobytes()}
        yield {"tag": f"tensor/{name}", "tensor": tensor}
        finite = numbers[np.isfinite(numbers)]
        if finite.size:
            yield {"tag": f"histogram/{name}", "histo": make_histogram(finite, _HISTOGRAM_BINS)}
