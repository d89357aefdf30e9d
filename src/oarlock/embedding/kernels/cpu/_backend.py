"""Calls the C++ table kernels. Operands and attributes are in the order that `ffi.cc` binds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oarlock.embedding.kernels.base import (
    Availability,
    Context,
    Entries,
    Segment,
    StackConfig,
    Storage,
)
from oarlock.embedding.kernels.common import operands, rules
from oarlock.embedding.kernels.cpu import library
from oarlock.embedding.kernels.row_access import PackedRows
from oarlock.optim import Optimizer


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
        return rules.has_rule(optimizer)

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
        levels = operands.NOT_QUANTIZED if config.levels is None else config.levels
        arrays = operands.arrays_to_look_up(config, storage)
        fence, *vectors = jax.ffi.ffi_call("oarlock_lookup", [context.fence, *results])(
            *operands.batch_operands(context, entries),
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
        hyperparameters = rules.hyperparameters(optimizer, context.step)
        inputs = [*operands.batch_operands(context, entries), hyperparameters, context.seed]
        arrays = operands.stored_arrays(config, storage)
        aliases = {len(inputs) + index: index for index in range(len(arrays))}
        updated = jax.ffi.ffi_call("oarlock_update", arrays, input_output_aliases=aliases)(
            *inputs,
            *arrays,
            *grads,
            rule=np.int32(rules.rule_number(optimizer)),
            idle_rows=np.bool_(config.updates_idle_rows),
            **_attributes(config, segments),
        )
        return operands.storage_of(config, updated)

    def fill(self, shape: tuple[int, ...], value: Array) -> Array:
        # C++ asks for huge pages, which save a TLB miss on nearly every row that is read.
        pattern = value.view(jnp.uint32) if value.dtype == jnp.float32 else value.astype(jnp.uint32)
        return jax.ffi.ffi_call("oarlock_fill", jax.ShapeDtypeStruct(shape, value.dtype))(pattern)


def _attributes(config: StackConfig, segments: Sequence[Segment]) -> dict[str, ArrayLike]:
    return {"lanes": np.int32(library.load().lanes), **operands.stack_attributes(config, segments)}
