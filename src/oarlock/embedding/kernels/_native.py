"""Calls the C++ kernels in cpu/ through XLA's FFI."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock import optim
from oarlock.embedding.kernels import _library
from oarlock.embedding.kernels._types import Context, Entries, Kind, Segment, Storage
from oarlock.optim._base import Hyper

_FORMATS = ("float32", "bfloat16", "float16")

# In the order of `Rule` in cpu/rules.h, each with the values for its `Hyper::own`.
_RULES: dict[type, Callable[[Hyper], list[Any]]] = {
    optim.SGD: lambda h: [],
    optim.Momentum: lambda h: [h.momentum, h.nesterov],
    optim.Adagrad: lambda h: [],
    optim.RowwiseAdagrad: lambda h: [],
    optim.AdagradMomentum: lambda h: [h.momentum, h.nesterov, 1 / h.exponent, h.b2, h.gain, h.eps],
    optim.Adadelta: lambda h: [h.rho, 1 - h.rho, h.eps],
    optim.Adam: lambda h: [
        *(h.step_size, h.b1, 1 - h.b1, h.b2, 1 - h.b2),
        *(h.eps_inside, h.eps_outside),
    ],
    optim.RMSProp: lambda h: [h.decay, 1 - h.decay, h.momentum, h.eps],
    optim.FTRL: lambda h: [
        *(-h.learning_rate_power, h.scale, h.scale_over_lr),
        *(h.l1, h.l2, h.l2_shrinkage, h.beta),
    ],
}


def has_rule(optimizer: optim.Optimizer | None) -> bool:
    # The exact type: a subclass may have changed the rule.
    return type(optimizer) in _RULES


def lookup(
    kind: Kind, segments: Sequence[Segment], storage: Storage, context: Context, entries: Entries
) -> tuple[list[Array], Array]:
    dim = storage.weights.shape[1]
    shapes = [jax.ShapeDtypeStruct((segment.bags, dim), jnp.float32) for segment in segments]
    fence, *vectors = jax.ffi.ffi_call("oarlock_lookup", [context.fence, *shapes])(
        *_operands(context, entries),
        np.array(kind.levels or (0, 0, 0), np.float32),
        *(_arrays(kind, storage) if kind.has_l2 else [storage.weights]),
        **_attributes(kind, segments),
    )
    return vectors, fence


def update(
    kind: Kind,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
    grads: Sequence[Array],
) -> Storage:
    optimizer = kind.optimizer
    assert optimizer is not None
    h = optimizer._at(context.step)
    hyper = [h.learning_rate, h.weight_decay, *h.clip_gradient, *h.clip_weight]
    hyper += _RULES[type(optimizer)](h)
    operands = [*_operands(context, entries), jnp.array(hyper, jnp.float32), context.seed]
    arrays = _arrays(kind, storage)
    aliases = {len(operands) + i: i for i in range(len(arrays))}
    weights, *rest = jax.ffi.ffi_call("oarlock_update", arrays, input_output_aliases=aliases)(
        *operands,
        *arrays,
        *grads,
        rule=np.int32(list(_RULES).index(type(optimizer))),
        idle_rows=np.bool_(optimizer._moves_idle_rows),
        **_attributes(kind, segments),
    )
    stamps = rest.pop() if kind.has_l2 else None
    return Storage(weights, dict(zip(optimizer.slots(), rest, strict=True)), stamps)


def fill(shape: tuple[int, ...], value: Array) -> Array:
    """An array of float32 `value`, or of uint16 zeros, on huge pages."""
    pattern = value.view(jnp.uint32) if value.dtype == jnp.float32 else value.astype(jnp.uint32)
    return jax.ffi.ffi_call("oarlock_fill", jax.ShapeDtypeStruct(shape, value.dtype))(pattern)


def _arrays(kind: Kind, storage: Storage) -> list[Array]:
    assert kind.optimizer is not None
    slots = [storage.slots[name] for name in kind.optimizer.slots()]
    return [storage.weights, *slots, *([] if storage.stamps is None else [storage.stamps])]


def _operands(context: Context, entries: Entries) -> list[Any]:
    def or_empty(array: Any, dtype: type) -> Any:
        return np.zeros(0, dtype) if array is None else array

    return [
        context.fence,
        or_empty(context.clock, np.float32),
        entries.rows,
        or_empty(entries.offsets, np.int32),
        or_empty(entries.weights, np.float32),
        or_empty(entries.scales, np.float32),
    ]


def _attributes(kind: Kind, segments: Sequence[Segment]) -> dict[str, Any]:
    return {
        "lanes": np.int32(_library.load().lanes),
        "format": np.int32(_FORMATS.index(kind.dtype.name)),
        "segments": np.array(segments, np.int64).ravel(),
    }
