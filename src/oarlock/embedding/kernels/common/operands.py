"""Flattens a stack and a batch into the operands of a compiled kernel."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oarlock._base.types import HostArray
from oarlock.embedding.kernels.base import (
    BatchArray,
    Context,
    Entries,
    Levels,
    Segment,
    StackConfig,
    Storage,
)

#: The types of a table, in the order of the C++ enum `Format`.
FORMATS = ("float32", "bfloat16", "float16")
#: A lookup takes a spacing of 0 to mean that it should not quantize.
NOT_QUANTIZED = Levels(0, 0, 0)


def stored_arrays(config: StackConfig, storage: Storage) -> list[Array]:
    """Lists the weights, the slots in the order that the optimizer declares, and any stamps."""
    names = () if config.optimizer is None else config.optimizer.slots()
    return jax.tree.leaves(
        [storage.weights, [storage.slots[name] for name in names], storage.stamps]
    )


def arrays_to_look_up(config: StackConfig, storage: Storage) -> list[Array]:
    """Lists the arrays that a lookup reads. Only pending l2 decay needs more than the weights."""
    arrays = stored_arrays(config, storage)
    return arrays if config.has_l2 else arrays[:1]


def storage_of(config: StackConfig, arrays: Sequence[Array]) -> Storage:
    """The inverse of `stored_arrays`."""
    names = () if config.optimizer is None else config.optimizer.slots()
    weights, *slots = arrays
    stamps = slots.pop() if config.has_l2 else None
    return Storage(weights, dict(zip(names, slots, strict=True)), stamps)


def or_empty(array: BatchArray | None, dtype: type[np.generic]) -> ArrayLike:
    """Returns the array, or for None an empty one, which a kernel takes to be absent."""
    return np.zeros(0, dtype) if array is None else array


def batch_operands(context: Context, entries: Entries) -> list[ArrayLike]:
    """Lists the operands that both a lookup and an update start with."""
    return [
        context.fence,
        or_empty(context.clock, np.float32),
        entries.rows,
        or_empty(entries.offsets, np.int32),
        or_empty(entries.weights, np.float32),
        or_empty(entries.scales, np.float32),
    ]


def segment_numbers(segments: Sequence[Segment]) -> HostArray:
    """Lists the four numbers of each segment, for the attribute "segments"."""
    return np.array(segments, np.int64).ravel()


def stack_attributes(config: StackConfig, segments: Sequence[Segment]) -> dict[str, ArrayLike]:
    """Returns the attributes that both a lookup and an update have."""
    return {
        "format": np.int32(FORMATS.index(config.dtype.name)),
        "segments": segment_numbers(segments),
    }
