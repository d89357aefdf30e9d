"""A trainer's folder: its lock, its metrics, and its checkpoints. Process 0 does the writing."""

import contextlib
import errno
import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterator
from typing import IO, Any

import jax

from oarlock._base import remote
from oarlock._base.files import naming, replacing
from oarlock._base.mirror import Mirror
from oarlock.runtime.messages import first_of
from oarlock.storage.checkpoints import series_in
from oarlock.training._state import Progress

LOCK = ".oarlock.lock"
METRICS = "metrics.jsonl"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        #: A path or a URL, as the user gave it.
        self.location = os.fspath(path)
        self.checkpoints = series_in(path)
        self._is_remote = remote.is_remote(path)
        self._mirror = Mirror(path, self._check_turn)
        #: Where the logs grow. For a store it is a temporary folder, which has nothing else.
        self.path = self._mirror.path
        self._metrics = self.path / METRICS
        self._is_locked = self._has_system_lock = False
        self._lock: IO[bytes] | None = None
        #: What this run has put into the lock file, where the system has no lock.
        self._mark: bytes | None = None
        self._events: Any = None

    def __fspath__(self) -> str:
        return self.location

    def names(self) -> set[str]:
        return remote.names(self.location)

    def read(self, name: str) -> bytes:
        return remote.read(remote.join(self.location, name))

    def write(self, name: str, contents: bytes) -> None:
        """All of it or nothing."""
        remote.write(remote.join(self.location, name), contents)

    def push(self) -> None:
        """Bring a store's logs up to date, if no other run has taken over.

        All processes call this together.
        """
        if self._is_remote:
            first_of(self._mirror.push)
        elif not self._has_system_lock:
            first_of(self._check_turn)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system lets go when this process dies, however it does.

        A store cannot tell a dead run from a live one, so there the run that came last goes on.
        So it does on a file system without locks, such as Lustre as it is often mounted.
        """
        if self._is_locked:
            yield
            return
        self._has_system_lock = first_of(self._take_lock)
        self._is_locked = True
        try:
            yield
        finally:
            self._is_locked, self._mark = False, None
            if self._lock is not None:
                self._lock.close()

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Within this, records share one TensorBoard file."""
        if self._events is not None or jax.process_index():
            yield
            return
        from tensorboardX.event_file_writer import EventsWriter

        self._claim()
        with self._mirror.kept(METRICS):
            with naming(self.path):
                self._events = EventsWriter(f"{self.path.absolute()}/events", f".{time.time_ns()}")
            try:
                yield
            finally:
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
            self.plot(record["split"], record["step"], record)

    def plot(self, group: str, step: int, record: dict[str, Any]) -> None:
        """A record's numbers, for TensorBoard alone. Any thread may call it within `logging`."""
        values = [
            {"tag": f"{group}/{name}", "simple_value": value}
            for name, value in record.items()
            if name != "step" and isinstance(value, int | float)
        ]
        self._write_event(step=step, summary={"value": values})

    def _write_event(self, **fields: Any) -> None:
        if self._events is not None:
            from tensorboardX.proto.event_pb2 import Event

            with naming(self.path):
                self._events.write_event(Event(wall_time=time.time(), **fields))
                self._events.flush()

    def _claim(self) -> None:
        """The lock's file also marks the folder as a trainer's."""
        self.path.mkdir(parents=True, exist_ok=True)
        if LOCK in (names := self.names()):
            return
        if METRICS in names and not self.checkpoints.steps():
            metrics = remote.join(self.location, METRICS)
            raise ValueError(f"{metrics} is not from a trainer. Choose another folder.")
        if self._is_remote:
            self.write(LOCK, b"")
        else:
            # Replacing the file would take another run's lock away.
            (self.path / LOCK).touch()

    def _check_turn(self) -> None:
        if self._mark is not None and self.read(LOCK) != self._mark:
            raise OSError(f"Another run has taken over {self.location}, so this one stops.")

    def _take_lock(self) -> bool:
        """Returns whether the system holds it."""
        self._claim()
        if not self._is_remote and self._take_system_lock():
            return True
        self._mark = uuid.uuid4().hex.encode()
        self.write(LOCK, self._mark)
        return False

    def _take_system_lock(self) -> bool:
        self._lock = (self.path / LOCK).open("ab")
        try:
            with naming(self.path / LOCK):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._lock.close()
            if isinstance(error, BlockingIOError):
                raise ValueError(
                    f"Another run is using {self.path}. Stop it first, or choose another folder."
                ) from None
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return False
        return True
