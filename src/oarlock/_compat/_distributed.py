"""Reaches the parts of `jax.distributed` that JAX keeps private.

Each function imports what it needs, so a release that moves one part breaks only that function.
"""

import functools
from typing import Any


def coordination_client() -> Any:
    """Returns the client of the key-value store that `jax.distributed.initialize` connected to."""
    from jax._src import distributed

    return distributed.global_state.client


def coordinator_address() -> str:
    """Returns the coordinator's "HOST:PORT", whether it was given or detected."""
    from jax._src import distributed

    return str(distributed.global_state.coordinator_address)


def bind_cpu_collectives(address: str) -> None:
    """Makes Gloo listen on `address`, and not on whatever this machine's name resolves to."""
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=address
    )
