"""One interface over the C++ and the XLA kernels. The choice is made when a program is lowered."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oarlock._base.table_call import TableCall
from oarlock._compat.dispatch import by_platform
from oarlock.embedding._layout import USUAL_FILL
from oarlock.embedding.kernels import _library, _native, _xla
from oarlock.embedding.kernels._lines import Lines
from oarlock.embedding.kernels._types import Context, Entries, Kind, Segment, Storage
from oarlock.embedding.kernels._xla import counted_rows, settled, squared_gradient_norm, take

__all__ = [
    "Context",
    "Entries",
    "Kind",
    "Segment",
    "Storage",
    "counted_rows",
    "describe",
    "fill",
    "lookup",
    "settled",
    "squared_gradient_norm",
    "take",
    "update",
]


def describe(platform: str) -> tuple[str, str]:
    """Which kernels run on a platform by default, "native" or "xla", and why."""
    if platform != "cpu":
        return "xla", f"the C++ kernels are for CPUs, and this is a {platform.upper()}"
    library = _library.load()
    return ("native", f"C++ with {library.detail}") if library.lanes else ("xla", library.detail)


def lookup(
    kind: Kind, segments: Sequence[Segment], storage: Storage, context: Context, entries: Entries
) -> tuple[list[Array], Array]:
    """Each segment's float32 [bags, dim] vectors, and a fence that waits for them."""
    if not any(segment.bags for segment in segments):
        empty = jnp.zeros((0, storage.weights.shape[1]), jnp.float32)
        return [empty] * len(segments), context.fence
    portable = functools.partial(_xla.lookup, kind, segments)
    cpu, work = portable, None
    if _is_native(kind, storage):
        cpu = functools.partial(_native.lookup, kind, segments)
        touched = storage if kind.has_l2 else storage[:1]
        work = _work("table_lookup", kind, segments, entries, touched)
    return by_platform(storage, context, entries, cpu=cpu, portable=portable, work=work)


def update(
    kind: Kind,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
    grads: Sequence[Array],
) -> Storage:
    """Run the optimizer once on each distinct row, after `context.fence`, in place."""
    portable = functools.partial(_xla.update, kind, segments)
    cpu, work = portable, None
    if kind.optimizer and _is_native(kind, storage) and _native.has_rule(kind.optimizer):
        cpu = functools.partial(_native.update, kind, segments)
        work = _work("table_update", kind, segments, entries, storage)
        work = work._replace(swept=len(storage.weights) * kind.optimizer._moves_idle_rows)
    written = functools.partial(_xla.written, kind, segments)
    return by_platform(
        storage, context, entries, grads, cpu=cpu, portable=portable, work=work, written=written
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def fill(native: bool, shape: tuple[int, ...], value: Array) -> Array:
    """A new array for a Storage."""
    portable = functools.partial(jnp.full, shape)
    cpu = functools.partial(_native.fill, shape) if native else portable
    return by_platform(value, cpu=cpu, portable=portable)


def _work(
    name: str, kind: Kind, segments: Sequence[Segment], entries: Entries, touched: Any
) -> TableCall:
    """For the cost model. Ids are taken to be spread evenly over the bags."""
    arrays, bags = jax.tree.leaves(touched), sum(segment.bags for segment in segments)
    ids = len(entries.rows) * (1 if entries.offsets is None else USUAL_FILL)
    tables: Counter[tuple[int, int]] = Counter()
    for segment in segments:
        tables[segment.first_row, segment.rows] += round(ids * segment.bags / max(bags, 1))
    return TableCall(
        name,
        tuple((rows, count) for (_, rows), count in tables.items()),
        bags=bags,
        dim=arrays[0].shape[1],
        arrays=len(arrays),
        row_bytes=sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in arrays),
        decays=kind.has_l2,
    )


def _is_native(kind: Kind, storage: Storage) -> bool:
    return kind.native and not isinstance(storage.weights, Lines)
