"""A trainer's folder: its lock, its metrics, and its checkpoints. Process 0 does the writing."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax

from oarlock._files import naming, replacing
from oarlock.parallel._messages import first_of
from oarlock.training._state import Progress
from oarlock.training.checkpoints import Series

LOCK = ".oarlock.lock"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoints = Series(self.path)
        self._metrics = self.path / "metrics.jsonl"
        self._is_locked = False
        self._lock: IO[bytes] | None = None
        self._events: Any = None

    def __fspath__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system lets go when this process dies, however it does."""
        if self._is_locked:
            yield
            return
        first_of(self._take_lock)
        self._is_locked = True
        try:
            yield
        finally:
            self._is_locked = False
            if self._lock is not None:
                self._lock.close()

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Within this, records share one TensorBoard file."""
        is_outermost = self._events is None and jax.process_index() == 0
        if is_outermost:
            from tensorboardX.event_file_writer import EventsWriter

            self._claim()
            with naming(self.path):
                self._events = EventsWriter(f"{self.path.absolute()}/events", f".{time.time_ns()}")
        try:
            yield
        finally:
            if is_outermost:
                events, self._events = self._events, None
                # A record that could not be written has been reported already.
                with contextlib.suppress(OSError):
                    events.close()

    def rewind(self, progress: Progress) -> None:
        """Forget what happened after `progress`, since it is about to happen again."""

        def is_past(line: bytes) -> bool:
            try:
                record = json.loads(line)
            except ValueError:  # cut off by a crash
                return False
            is_redone = progress.validation_is_due and record.get("split") == "validation"
            return line.endswith(b"\n") and record.get("step", 0) + is_redone <= progress.step

        def in_first_process() -> None:
            self.checkpoints.tidy(progress.step)
            if self._metrics.exists():
                with (
                    replacing(self._metrics) as partial,
                    self._metrics.open("rb") as lines,
                    partial.open("wb") as kept,
                ):
                    kept.writelines(line for line in lines if is_past(line))

        first_of(in_first_process)
        self.checkpoints.damaged.clear()
        # TensorBoard drops what it has from this step on.
        self._write_event(step=progress.step + 1, session_log={"status": "START"})

    def log(self, record: dict[str, Any]) -> None:
        if jax.process_index():
            return
        with self.logging():
            with naming(self._metrics), self._metrics.open("a") as file:
                print(json.dumps(record), file=file)
            values = [
                {"tag": f"{record['split']}/{name}", "simple_value": value}
                for name, value in record.items()
                if name != "step" and isinstance(value, int | float)
            ]
            self._write_event(step=record["step"], summary={"value": values})

    def _write_event(self, **fields: Any) -> None:
        if self._events is not None:
            from tensorboardX.proto.event_pb2 import Event

            with naming(self.path):
                self._events.write_event(Event(wall_time=time.time(), **fields))
                self._events.flush()

    def _claim(self) -> None:
        """The lock's file also marks the folder as a trainer's."""
        self.path.mkdir(parents=True, exist_ok=True)
        is_ours = (self.path / LOCK).exists() or self.checkpoints.steps()
        if self._metrics.exists() and not is_ours:
            raise ValueError(f"{self._metrics} is not from a trainer. Choose another folder.")
        (self.path / LOCK).touch()

    def _take_lock(self) -> None:
        self._claim()
        self._lock = (self.path / LOCK).open("ab")
        try:
            with naming(self.path / LOCK):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ValueError(
                f"Another run is using {self.path}. Stop it first, or choose another folder."
            ) from None
