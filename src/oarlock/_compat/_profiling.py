"""Starts XLA's profiler directly, without the files that `jax.profiler` writes."""

from typing import Any

import jax


def profiler_session(options: jax.profiler.ProfileOptions) -> Any:
    """Starts recording, and returns XLA's session.

    The session's `stop()` returns a serialized XSpace, in half the time that
    `jax.profiler.stop_trace` takes. If another session was already under way, it is `stop` that
    raises a RuntimeError.
    """
    from jax._src.lib import _profiler

    # A TPU's tracer is found only once its backend has started.
    jax.devices()
    return _profiler.ProfilerSession(options)
