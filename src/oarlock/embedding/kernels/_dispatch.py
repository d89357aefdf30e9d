"""The kernels as the engines call them.

Each function collects the back ends that could serve its call, one for each platform, and hands
them to `by_platform`. Which of them runs is decided when the program is lowered.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from oarlock._base.table_call import TableCall
from oarlock._compat.dispatch import by_platform
from oarlock.embedding._layout import USUAL_FILL
from oarlock.embedding.kernels import cpu, xla
from oarlock.embedding.kernels._registry import FALLBACK
from oarlock.embedding.kernels.base import (
    Context,
    Entries,
    Segment,
    StackConfig,
    Storage,
    TableKernels,
)
from oarlock.embedding.kernels.keys import Admissions, KeyMap, Slots

_Form = TypeVar("_Form", bound=Callable[..., object])


def lookup(
    config: StackConfig,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
) -> tuple[list[Array], Array]:
    """Returns each segment's float32 [bags, dim] vectors, and a fence that depends on them."""
    if not any(segment.bags for segment in segments):
        empty = jnp.zeros((0, storage.weights.shape[1]), jnp.float32)
        return [empty] * len(segments), context.fence
    backends = _first_for_each_platform(
        backend for backend in config.backends if backend.supports_storage(storage)
    )
    work = None
    if "cpu" in backends:
        # Only pending l2 decay makes a lookup read the slots and the stamps.
        read = storage if config.has_l2 else Storage(storage.weights, {}, None)
        work = _describe_work("table_lookup", config, segments, entries, read)
    return by_platform(
        storage,
        context,
        entries,
        native={
            platform: functools.partial(backend.lookup, config, segments)
            for platform, backend in backends.items()
        },
        portable=functools.partial(FALLBACK.lookup, config, segments),
        work=work,
    )


def update(
    config: StackConfig,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
    grads: Sequence[Array],
) -> Storage:
    """Runs the optimizer once on each distinct row, in place, after `context.fence`."""
    optimizer = config.optimizer
    assert optimizer is not None
    backends = _first_for_each_platform(
        backend
        for backend in config.backends
        if backend.supports_storage(storage) and backend.supports_optimizer(optimizer)
    )
    work = None
    if "cpu" in backends:
        work = _describe_work("table_update", config, segments, entries, storage)
        if config.updates_idle_rows:
            work = work._replace(swept=len(storage.weights))
    return by_platform(
        storage,
        context,
        entries,
        grads,
        native={
            platform: functools.partial(backend.update, config, segments)
            for platform, backend in backends.items()
        },
        portable=functools.partial(FALLBACK.update, config, segments),
        work=work,
        written=functools.partial(xla.written_rows, config, segments),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def fill(backends: tuple[TableKernels, ...], shape: tuple[int, ...], value: Array) -> Array:
    """Allocates an array for a `Storage`, filled with a float32 scalar or an unsigned zero."""
    native = {
        platform: functools.partial(backend.fill, shape)
        for platform, backend in _first_for_each_platform(backends).items()
    }
    return by_platform(value, native=native, portable=functools.partial(FALLBACK.fill, shape))


def find_keys(
    backends: tuple[TableKernels, ...], resident: Slots, directory: Array, batch: Array
) -> Array:
    """Returns each key's row, or its table's shared row, or -1 if it is not of this device."""
    # The tracer knows a kernel's tables as the operands before its fence.
    arguments = (resident, jnp.int32(0), directory, batch)
    native = _on_cpu(backends, cpu.find_keys)
    return by_platform(*arguments, native=native, portable=xla.find_keys)


def admit_keys(
    backends: tuple[TableKernels, ...],
    key_map: KeyMap,
    context: Context,
    directory: Array,
    batch: Array,
    found: Array,
) -> Admissions:
    """Applies a step's sightings to the map, in place and after `context.fence`.

    `found` is the result of `find_keys` for the same map and batch.
    """
    arguments = (key_map, context.fence, context.step, directory, batch, found)
    native = _on_cpu(backends, cpu.admit_keys)
    return by_platform(*arguments, native=native, portable=xla.admit_keys)


def write_rows(
    backends: tuple[TableKernels, ...], storage: Storage, fence: Array, rows: Array, values: Storage
) -> Storage:
    """Writes some rows of each of a stack's arrays, in place and after `fence`.

    The rows are distinct and rising, and -1 may follow them. An array of `values` that has one row
    gives it to all.
    """

    def written(storage: Storage, fence: Array, rows: Array, values: Storage) -> list[Array]:
        return [array for array in jax.tree.leaves(values) if array.dtype == jnp.float32]

    supporting = [backend for backend in backends if backend.supports_storage(storage)]
    native = _on_cpu(supporting, cpu.write_rows)
    arguments = (storage, fence, rows, values)
    return by_platform(*arguments, native=native, portable=xla.write_rows, written=written)


def _on_cpu(backends: Iterable[TableKernels], form: _Form) -> dict[str, _Form]:
    """The native forms of a kernel that only the C++ back end has."""
    is_wanted = any(isinstance(backend, cpu.CpuKernels) for backend in backends)
    return {"cpu": form} if is_wanted else {}


def _first_for_each_platform(backends: Iterable[TableKernels]) -> dict[str, TableKernels]:
    chosen: dict[str, TableKernels] = {}
    for backend in backends:
        if backend.platform is not None:
            chosen.setdefault(backend.platform, backend)
    return chosen


def _describe_work(
    name: str, config: StackConfig, segments: Sequence[Segment], entries: Entries, used: Storage
) -> TableCall:
    """Tells the cost model what a CPU kernel does to the arrays in `used`.

    The lengths of the bags are not known while tracing, so they are taken to be equal.
    """
    arrays = jax.tree.leaves(used)
    bags = sum(segment.bags for segment in segments)
    ids = len(entries.rows) * (1 if entries.offsets is None else USUAL_FILL)
    ids_by_table: Counter[tuple[int, int]] = Counter()
    for segment in segments:
        ids_by_table[segment.first_row, segment.rows] += round(ids * segment.bags / max(bags, 1))
    return TableCall(
        name,
        tuple((rows, count) for (_, rows), count in ids_by_table.items()),
        bags=bags,
        dim=used.weights.shape[1],
        arrays=len(arrays),
        row_bytes=sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays),
        decays=config.has_l2,
    )
