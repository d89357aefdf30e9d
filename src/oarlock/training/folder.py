"""A trainer's folder, on a disk or in an object store: its lock, its logs and its checkpoints."""

import contextlib
import errno
import fcntl
import json
import os
import time
from collections.abc import Iterator

import jax

from oarlock._base import remote
from oarlock._base.files import naming
from oarlock._base.mirror import Mirror
from oarlock._base.types import JsonObject
from oarlock.runtime.messages import first_of
from oarlock.storage.checkpoints import series_in
from oarlock.training._lease import Lease, in_use, is_lease
from oarlock.training._logs import METRICS, Logs
from oarlock.training._progress import Progress

__all__ = ["LOCK", "METRICS", "Folder"]

#: The system's lock is taken on this file. It also marks the folder as a trainer's.
LOCK = ".oarlock.lock"
#: What `flock` says on a file system without locks, such as Lustre as it is often mounted.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Folder:
    """Process 0 does the writing, but all processes call the methods that write together.

    Attributes:
        location: A path or a URL, as the user gave it.
        checkpoints: The folder's checkpoints.
        path: The local folder in which the logs grow. For a store it is a temporary one.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.location = os.fspath(path)
        self.checkpoints = series_in(path)
        self._is_remote = remote.is_remote(path)
        self._mirror = Mirror(path, self._check_lease)
        self.path = self._mirror.path
        self._is_locked = False
        #: Whether the lock is a lease, which has to be checked. Every process knows this.
        self._is_leased = False
        self._lease: Lease | None = None
        self._logs: Logs | None = None

    def __fspath__(self) -> str:
        return self.location

    def names(self) -> set[str]:
        """The names of its files and folders, but for the leases that come and go."""
        return {name for name in remote.names(self.location) if not is_lease(name)}

    def read(self, name: str) -> bytes:
        """One of its files."""
        return remote.read(remote.join(self.location, name))

    def write(self, name: str, contents: bytes) -> None:
        """Write all of a file or nothing."""
        remote.write(remote.join(self.location, name), contents)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. If this process dies, however it does, the next can come in.

        Raises:
            ValueError: Another run is using the folder.
        """
        if self._is_locked:
            yield
            return
        with contextlib.ExitStack() as held:
            self._is_leased = first_of(lambda: self._lock(held))
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = self._is_leased = False
                self._lease = None

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Keep the logs open, so that all records within the block share one events file."""
        if self._logs is not None or jax.process_index() != 0:
            yield
            return
        self._mark_as_ours()
        with self._mirror.kept(METRICS), contextlib.closing(Logs(self.path)) as logs:
            self._logs = logs
            try:
                yield
            finally:
                self._logs = None

    def rewind(self, progress: Progress) -> None:
        """Within `logging`, forget what happened after `progress`, as it will happen again."""

        def in_first_process() -> None:
            assert self._logs is not None
            self.checkpoints.tidy(progress.step)
            self._logs.rewind(progress)

        first_of(in_first_process)
        self.checkpoints.damaged.clear()

    def log(self, record: JsonObject) -> None:
        """Add a record to the logs."""
        if jax.process_index() != 0:
            return
        if self._is_remote and not self._is_locked and self._has_a_lease():
            # A live run uploads its own copy of the metrics whole, which would erase this line.
            self.write(f"metrics-{time.time_ns()}.jsonl", json.dumps(record).encode() + b"\n")
            return
        with self.logging():
            assert self._logs is not None
            self._logs.add(record)

    def plot(self, group: str, step: int, record: JsonObject) -> None:
        """Within `logging`, write a record's numbers for TensorBoard alone, from any thread."""
        if self._logs is not None:
            self._logs.plot(group, step, record)

    def push(self) -> None:
        """Bring a store's logs up to date. Raises an OSError if another run has taken over."""
        if self._is_remote:
            first_of(self._mirror.push)
        elif self._is_leased:
            first_of(self._check_lease)

    def _lock(self, held: contextlib.ExitStack) -> bool:
        """Take the system's lock, or else a lease. Returns whether it is a lease."""
        self._mark_as_ours()
        if not self._is_remote and self._take_system_lock(held):
            return False
        self._lease = Lease(self.location)
        held.callback(self._lease.release)
        return True

    def _take_system_lock(self, held: contextlib.ExitStack) -> bool:
        file = held.enter_context((self.path / LOCK).open("ab"))
        try:
            with naming(self.path / LOCK):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(self.path) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return False
        return True

    def _mark_as_ours(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        names = self.names()
        if LOCK in names:
            return
        if METRICS in names and not self.checkpoints.steps():
            metrics = remote.join(self.location, METRICS)
            raise ValueError(f"{metrics} is not from a trainer. Choose another folder.")
        if self._is_remote:
            self.write(LOCK, b"")
        else:
            # Replacing the file would take another run's lock away.
            (self.path / LOCK).touch()

    def _has_a_lease(self) -> bool:
        return any(map(is_lease, remote.names(self.location)))

    def _check_lease(self) -> None:
        lease = self._lease
        if lease is not None:
            lease.check()
