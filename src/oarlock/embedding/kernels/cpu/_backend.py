"""Calls the C++ table kernels. Operands and attributes are in the order that `ffi.cc` binds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oarlock.embedding.kernels.base import (
    Availability,
    BatchArray,
    Context,
    Entries,
    Levels,
    Segment,
    StackConfig,
    Storage,
)
from oarlock.embedding.kernels.cpu import _rules, library
from oarlock.embedding.kernels.row_access import PackedRows
from oarlock.optim import Optimizer

#: The types of a table, in the order of the C++ enum `Format`.
_FORMATS = ("float32", "bfloat16", "float16")
#: The C++ lookup takes a spacing of 0 to mean that it should not quantize.
_NOT_QUANTIZED = Levels(0, 0, 0)


class CpuKernels:
    """The `TableKernels` of a CPU: threaded and vectorised C++ for the built-in optimizers."""

    name = "native"
    platform: str | None = "cpu"
    is_default = True

    def availability(self) -> Availability:
        loaded = library.load()
        if loaded.is_loaded:
            return Availability(True, f"C++ with {loaded.detail}")
        return Availability(False, loaded.detail)

    def supports_storage(self, storage: Storage) -> bool:
        return not isinstance(storage.weights, PackedRows)

    def supports_optimizer(self, optimizer: Optimizer) -> bool:
        return _rules.has_rule(optimizer)

    def lookup(
        self,
        config: StackConfig,
        segments: Sequence[Segment],
        storage: Storage,
        context: Context,
        entries: Entries,
    ) -> tuple[list[Array], Array]:
        dim = storage.weights.shape[1]
        results = [jax.ShapeDtypeStruct((segment.bags, dim), jnp.float32) for segment in segments]
        levels = _NOT_QUANTIZED if config.levels is None else config.levels
        arrays = _stored_arrays(config, storage)
        if not config.has_l2:
            # Only pending l2 decay makes a lookup read more than the weights.
            arrays = arrays[:1]
        fence, *vectors = jax.ffi.ffi_call("oarlock_lookup", [context.fence, *results])(
            *_batch_operands(context, entries),
            np.array(levels, np.float32),
            *arrays,
            **_attributes(config, segments),
        )
        return vectors, fence

    def update(
        self,
        config: StackConfig,
        segments: Sequence[Segment],
        storage: Storage,
        context: Context,
        entries: Entries,
        grads: Sequence[Array],
    ) -> Storage:
        optimizer = config.optimizer
        assert optimizer is not None
        hyperparameters = _rules.hyperparameters(optimizer, context.step)
        operands = [*_batch_operands(context, entries), hyperparameters, context.seed]
        arrays = _stored_arrays(config, storage)
        aliases = {len(operands) + index: index for index in range(len(arrays))}
        weights, *slots = jax.ffi.ffi_call("oarlock_update", arrays, input_output_aliases=aliases)(
            *operands,
            *arrays,
            *grads,
            rule=np.int32(_rules.rule_number(optimizer)),
            idle_rows=np.bool_(config.updates_idle_rows),
            **_attributes(config, segments),
        )
        stamps = slots.pop() if config.has_l2 else None
        return Storage(weights, dict(zip(optimizer.slots(), slots, strict=True)), stamps)

    def fill(self, shape: tuple[int, ...], value: Array) -> Array:
        # C++ asks for huge pages, which save a TLB miss on nearly every row that is read.
        pattern = value.view(jnp.uint32) if value.dtype == jnp.float32 else value.astype(jnp.uint32)
        return jax.ffi.ffi_call("oarlock_fill", jax.ShapeDtypeStruct(shape, value.dtype))(pattern)


def _stored_arrays(config: StackConfig, storage: Storage) -> list[Array]:
    """Lists the weights, the slots in the order that the optimizer declares, and any stamps."""
    names = () if config.optimizer is None else config.optimizer.slots()
    return jax.tree.leaves(
        [storage.weights, [storage.slots[name] for name in names], storage.stamps]
    )


def _batch_operands(context: Context, entries: Entries) -> list[ArrayLike]:
    """Lists the operands that both kernels start with. An empty array stands for an absent one."""

    def or_empty(array: BatchArray | None, dtype: type[np.generic]) -> ArrayLike:
        return np.zeros(0, dtype) if array is None else array

    return [
        context.fence,
        or_empty(context.clock, np.float32),
        entries.rows,
        or_empty(entries.offsets, np.int32),
        or_empty(entries.weights, np.float32),
        or_empty(entries.scales, np.float32),
    ]


def _attributes(config: StackConfig, segments: Sequence[Segment]) -> dict[str, ArrayLike]:
    return {
        "lanes": np.int32(library.load().lanes),
        "format": np.int32(_FORMATS.index(config.dtype.name)),
        "segments": np.array(segments, np.int64).ravel(),
    }
