"""Calls the CUDA table kernels. Operands and attributes are in the order that `ffi.cc` binds."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.embedding.kernels.base import (
    Availability,
    Context,
    Entries,
    Segment,
    StackConfig,
    Storage,
)
from oarlock.embedding.kernels.common import operands, rules
from oarlock.embedding.kernels.common.loading import UnusableError
from oarlock.embedding.kernels.cuda import library
from oarlock.embedding.kernels.row_access import PackedRows
from oarlock.optim import Optimizer

#: The floats in the C++ struct `Hyper`, which the kernels read where XLA has put it.
_HYPER_SIZE = 14


class CudaKernels:
    """The `TableKernels` of an NVIDIA GPU, for the built-in optimizers."""

    name = "cuda"
    platform: str | None = "gpu"
    # It becomes a default once `make gpu` has passed on a real card.
    is_default = False

    @functools.cached_property
    def _library(self) -> library.Library:
        return library.load()

    def availability(self) -> Availability:
        try:
            return Availability(True, f"built with CUDA {self._library.cuda_version}")
        except UnusableError as error:
            return Availability(False, str(error))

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
        fence, *vectors = jax.ffi.ffi_call("oarlock_cuda_lookup", [context.fence, *results])(
            *operands.batch_operands(context, entries),
            *operands.arrays_to_look_up(config, storage),
            lower=np.float32(levels.lower),
            upper=np.float32(levels.upper),
            spacing=np.float32(levels.spacing),
            **operands.stack_attributes(config, segments),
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
        inputs = [
            *operands.batch_operands(context, entries),
            jnp.pad(hyperparameters, (0, _HYPER_SIZE - len(hyperparameters))),
            context.seed,
            *_sort_by_row(segments, entries),
        ]
        rows, dim = storage.weights.shape
        idle_rows = rows if config.updates_idle_rows else 0
        workspace_bytes = self._library.workspace_bytes(len(entries.rows), dim, idle_rows)
        arrays = operands.stored_arrays(config, storage)
        _, *updated = jax.ffi.ffi_call(
            "oarlock_cuda_update",
            [jax.ShapeDtypeStruct((workspace_bytes,), jnp.uint8), *arrays],
            input_output_aliases={len(inputs) + index: 1 + index for index in range(len(arrays))},
        )(
            *inputs,
            *arrays,
            *grads,
            rule=np.int32(rules.rule_number(optimizer)),
            idle_rows=np.bool_(config.updates_idle_rows),
            **operands.stack_attributes(config, segments),
        )
        return operands.storage_of(config, updated)

    def fill(self, shape: tuple[int, ...], value: Array) -> Array:
        return jnp.full(shape, value)


def _sort_by_row(segments: Sequence[Segment], entries: Entries) -> tuple[Array, Array, Array]:
    """Returns the fields of the C++ struct `SortedEntries`."""
    size = len(entries.rows)
    keys_type = jax.ShapeDtypeStruct((size,), jnp.uint32)
    bags_type = jax.ShapeDtypeStruct((0 if entries.offsets is None else size,), jnp.int32)
    keys, bags = jax.ffi.ffi_call("oarlock_cuda_keys", [keys_type, bags_type])(
        entries.rows,
        operands.or_empty(entries.offsets, np.int32),
        segments=operands.segment_numbers(segments),
    )
    # XLA hands a sort to CUB's radix sort only in this plain form: one key, and one value. It must
    # be stable, because it decides the order of each row's sum.
    keys, order = lax.sort_key_val(keys, jnp.arange(size, dtype=jnp.int32), is_stable=True)
    return keys, order, bags
