"""Profiles this process with XLA's profiler.

`record` is for users. The trainer's hook and the profile server use `Recording`, since they start
and stop a profile in separate calls.
"""

import contextlib
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from oarlock._base import remote
from oarlock.profiler import sessions


class BusyError(RuntimeError):
    """The profiler is in use. XLA takes only one profile at a time in a process."""


#: JAX has a lock of its own, but does not know of continuous profiling. Without this lock, a
#: profile that began during that would fail only at its end.
_PROFILER_LOCK = threading.Lock()


@contextlib.contextmanager
def record(
    folder: remote.Location, *, session: str | None = None, python: bool = False
) -> Iterator[str]:
    """Profiles a `with` block. The profile is written when the block ends, even by an error.

    JAX runs ahead of its devices, so wait for your results before the block ends.

    Args:
        folder: A log folder, which may be in s3:// or gs://. The capture goes under its
            plugins/profile/, where TensorBoard looks.
        session: The capture's name, which by default is the time. Give all processes of a job the
            same one.
        python: Whether to record every call of a Python function too, which slows those calls.

    Yields:
        The capture's folder, for `read` once the block has ended.

    Raises:
        ValueError: `session` is not a valid name, or is that of an existing capture.
        RuntimeError: Another profile is being taken in this process.
        OSError: The folder cannot be written. If the profile had been taken, the error says in
            which temporary folder it is kept.

    Example:
        >>> import jax, jax.numpy as jnp, numpy as np
        >>> import oarlock as ol
        >>> x = np.ones((64, 64), np.float32)
        >>> square = jax.jit(jnp.matmul).lower(x, x).compile()
        >>> with ol.profiler.record("logs", session="square") as path:
        ...     _ = square(x, x).block_until_ready()
        >>> path
        'logs/plugins/profile/square'
        >>> costliest = ol.profiler.read(path).ops[0]
        >>> costliest.category, costliest.flops == 2 * 64**3
        ('matmul', True)
    """
    if session is None:
        path = sessions.session_path(folder, sessions.new_session(folder))
    else:
        path = sessions.session_path(folder, session)
        # With several processes, the files may be those of the others in this same capture.
        if jax.process_count() == 1 and sessions.files_in(path):
            raise ValueError(f"{path} holds a capture already. Give the session another name.")
    sessions.prepare(folder)
    recording = Recording(python)
    try:
        yield path
    finally:
        save(path, recording.stop())


class Recording:
    """Runs XLA's profiler from its creation until `stop`.

    Args:
        python: Whether to record every call of a Python function too.
        host_level: How much of the host's work to record, from 1 to 3. A CPU's operations need 2.

    Raises:
        BusyError: Another profile is being taken.
    """

    def __init__(self, python: bool = False, host_level: int = 2) -> None:
        options = profiler_options(python, host_level)
        with contextlib.ExitStack() as stack:
            stack.enter_context(reserve_profiler())
            # JAX gives the profile only as a file.
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-"))
            try:
                jax.profiler.start_trace(self._scratch, profiler_options=options)
            except RuntimeError as error:
                raise BusyError(f"The profiler cannot start: {error}") from None
            self._cleanup = stack.pop_all()

    def stop(self) -> bytes:
        """Ends the recording, and returns the contents of its .xplane.pb file."""
        with self._cleanup:
            jax.profiler.stop_trace()
            return next(Path(self._scratch).rglob(f"*{sessions.XPLANE_SUFFIX}")).read_bytes()


def save(session_folder: str, data: bytes) -> None:
    """Writes what `Recording.stop` returned as this process's file of a capture."""
    host = socket.gethostname()
    if jax.process_count() > 1:
        host += f"_{jax.process_index()}"

    def write(folder: str) -> None:
        remote.write(sessions.file_path(folder, host), data)

    sessions.write_or_keep(write, session_folder)


@contextlib.contextmanager
def reserve_profiler() -> Iterator[None]:
    """Holds the right to use the profiler, or raises a BusyError if another holds it."""
    if not _PROFILER_LOCK.acquire(blocking=False):
        raise BusyError("The profiler cannot start: another profile is being taken.")
    try:
        yield
    finally:
        _PROFILER_LOCK.release()


def profiler_options(python: bool, host_level: int) -> jax.profiler.ProfileOptions:
    """JAX's options for the arguments of `Recording`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 1 if python else 0
    options.host_tracer_level = host_level
    return options
