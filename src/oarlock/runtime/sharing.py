"""Passes large data between a job's processes, through their devices.

The coordinator, which carries `messages`, takes some thirty times as long for each byte. Unlike
those messages, this data must not be sent while another thread runs a step.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from numpy.typing import NDArray

from oarlock.runtime.joining import connect
from oarlock.runtime.messages import gather

#: Data travels in blocks of one size, so that one compiled program serves.
_BLOCK_BYTES = 2**20


def gather_large(data: bytes | memoryview) -> list[NDArray[np.uint8]]:
    """Every process's `data`, by rank. All must call this together."""
    own = np.frombuffer(data, np.uint8)
    if jax.process_count() == 1:
        return [own]
    # The devices would give up on a process that is long in coming, and this does not.
    sizes = gather(len(own))
    # This is the mesh that `process_allgather` uses.
    connect(Mesh(np.reshape(jax.devices(), (len(sizes), -1)), ("processes", "local_devices")))
    received = [np.empty(size, np.uint8) for size in sizes]
    for start in range(0, max(sizes), _BLOCK_BYTES):
        block = own[start : start + _BLOCK_BYTES]
        if len(block) < _BLOCK_BYTES:
            block = np.pad(block, (0, _BLOCK_BYTES - len(block)))
        for whole, part in zip(received, multihost_utils.process_allgather(block), strict=True):
            room = whole[start : start + _BLOCK_BYTES]
            room[:] = part[: len(room)]
    return received


def shares(sizes: Sequence[int]) -> list[slice]:
    """Divides some tasks into a run of neighbours for each process, with about equal sizes."""
    weights = np.maximum(sizes, 1)
    middles = np.cumsum(weights) - weights / 2
    bounds = np.searchsorted(middles, np.linspace(0, weights.sum(), jax.process_count() + 1))
    return list(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))
