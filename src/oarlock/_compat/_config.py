"""Reads and overrides settings of JAX for which it has no documented accessor."""

import contextlib
from collections.abc import Iterator

import jax


def default_device() -> jax.Device | str | None:
    """Returns this thread's `jax.default_device`: a device, a platform's name, or None."""
    return jax.default_device.value


def first_device() -> jax.Device:
    """Returns the device on which this thread's new arrays are placed."""
    device = default_device()
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


@contextlib.contextmanager
def without_source_locations() -> Iterator[None]:
    """Keeps the names of source files out of the programs that are lowered meanwhile."""
    name = "jax_traceback_in_locations_limit"
    before = jax.config.values[name]
    jax.config.update(name, 0)
    try:
        yield
    finally:
        jax.config.update(name, before)
