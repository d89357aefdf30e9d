"""Traces a trainer's steps and writes the traces out, as the variable OARLOCK_TRACE asks.

This is the tracer's interface to the trainer. The trainer makes a `Session` if `from_environment`
returns settings, and trains within `Session.opened`. Whenever `steps_until_trace` gives 0, it calls
`Session.traced` in place of its step, and passes the trace to `Session.write`.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator

import jax

from oarlock._base import remote
from oarlock._base.files import naming
from oarlock._base.mirror import Mirror
from oarlock._base.types import PyTree
from oarlock.tracer._environment import VARIABLE, Settings, from_environment
from oarlock.tracer._function import TracedFunction
from oarlock.tracer._heat_map import HeatMap
from oarlock.tracer._tensorboard import EventFile
from oarlock.tracer._tensors import Tensor
from oarlock.tracer._trace import Trace

__all__ = ["TRACE_FILE", "Session", "Settings", "from_environment"]

#: The file in a trace folder that has one line of JSON for each traced step.
TRACE_FILE = "trace.jsonl"


class Session:
    """The tracing of one trainer. Every process traces, and process 0 writes.

    Args:
        step: The trainer's step function.
        settings: What to trace, how often, and where to write it.
        home: The trainer's folder, if it has one. By default traces go to "trace" inside it, and
            otherwise to standard error.

    Attributes:
        traced: `step`, instrumented so that it returns `(result, trace)`.
    """

    def __init__(self, step: Callable[..., PyTree], settings: Settings, home: str | None) -> None:
        self.traced = TracedFunction(step, settings.options)
        self._every = settings.every
        self._folder = _output_folder(settings.out, home)
        # Files are appended to in a local folder, which is mirrored if it stands for a remote one.
        self._mirror = None if self._folder is None else Mirror(self._folder)
        self._heat_map = HeatMap()
        self._events: EventFile | None = None
        self._reported_tensors: tuple[Tensor, ...] | None = None

    def steps_until_trace(self, step: int) -> int:
        """Returns how many steps come before the next traced one, once `step` steps are done.

        The first step is traced.
        """
        return -step % self._every

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps the output files open, and draws the heat map at the end, even after an error."""
        if self._mirror is None or jax.process_index() != 0:
            yield
            return
        local = self._mirror.path
        with self._mirror.kept(TRACE_FILE), contextlib.closing(EventFile(local)) as events:
            self._events = events
            print(f"{VARIABLE} is set, so traces go to {self._folder}.", file=sys.stderr)
            try:
                yield
            finally:
                if not self._heat_map.is_empty:
                    self._heat_map.draw(local / "heat_map.svg")

    def write(self, trace: Trace, step: int) -> None:
        """Writes a trace out under the trainer's step number."""
        if jax.process_index() != 0:
            return
        trace = dataclasses.replace(trace, step=step)
        if self._mirror is None or self._events is None:
            print(trace.table(), file=sys.stderr)
            return
        local = self._mirror.path
        with naming(local), (local / TRACE_FILE).open("a") as lines:
            print(trace.to_json(tensors=False), file=lines)
            # The traces of one compiled program share their tuple of tensors.
            if trace.tensors is not self._reported_tensors:
                (local / "report.txt").write_text(trace.report() + "\n", "utf-8")
                self._reported_tensors = trace.tensors
        self._events.add(trace)
        self._heat_map.add(trace)


def _output_folder(out: str, home: str | None) -> remote.Location | None:
    """Returns the folder that traces go to, or None for standard error."""
    if out == "-":
        return None
    if out:
        return out
    return remote.join(home, "trace") if home else None
