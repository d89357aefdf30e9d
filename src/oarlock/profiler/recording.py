"""Profiles this process."""

import contextlib
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from oarlock._base import remote
from oarlock.profiler import sessions


class BusyError(RuntimeError):
    """XLA takes one profile at a time."""


#: JAX does not know of continuous profiling, and would fail only at its own profile's end.
_TAKEN = threading.Lock()


@contextlib.contextmanager
def taken() -> Iterator[None]:
    if not _TAKEN.acquire(blocking=False):
        raise BusyError("The profiler cannot start: another profile is being taken.")
    try:
        yield
    finally:
        _TAKEN.release()


def options_for(python: bool, host_level: int) -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = int(python), host_level
    return options


class Recording:
    """Runs XLA's profiler from its creation until `stop`."""

    def __init__(self, python: bool = False, host_level: int = 2) -> None:
        options = options_for(python, host_level)
        with contextlib.ExitStack() as stack:
            stack.enter_context(taken())
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-"))
            try:
                jax.profiler.start_trace(self._scratch, profiler_options=options)
            except RuntimeError as error:
                raise BusyError(f"The profiler cannot start: {error}") from None
            self._cleanup = stack.pop_all()

    def stop(self) -> bytes:
        """The serialized XSpace."""
        with self._cleanup:
            jax.profiler.stop_trace()
            return next(Path(self._scratch).rglob(f"*{sessions.XPLANE}")).read_bytes()


def save(session: str, data: bytes) -> None:
    """Write this process's file of a capture."""
    suffix = f"_{jax.process_index()}" if jax.process_count() > 1 else ""
    host = socket.gethostname() + suffix
    sessions.write_or_keep(lambda root: remote.write(sessions.file_path(root, host), data), session)


@contextlib.contextmanager
def record(
    folder: remote.Location, *, session: str | None = None, python: bool = False
) -> Iterator[str]:
    """Profile a `with` block. It gives the capture's folder, for `read` once the block has ended.

    Wait for your results before the block ends, as JAX runs ahead of the devices.

    Args:
        folder: The capture goes under its plugins/profile/, where TensorBoard looks.
        session: The capture's name, by default the time. Give the processes of a job the same one.
        python: Also records every call of a Python function, which slows them.
    """
    path = sessions.session_path(
        folder, sessions.new_session(folder) if session is None else session
    )
    if session is not None and jax.process_count() == 1 and sessions.files_in(path):
        raise ValueError(f"{path} holds a capture already. Give the session another name.")
    sessions.prepare(folder)
    recording = Recording(python)
    try:
        yield path
    finally:
        save(path, recording.stop())
