"""DLRM's interaction: the dot product of every pair of an example's vectors."""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from oarlock._compat.fused import Fused
from oarlock.embedding.kernels import _library


def pairwise_dots(vectors: ArrayLike | Sequence[ArrayLike]) -> Array:
    """The dot product of every pair of fields: [batch, fields * (fields - 1) / 2].

    Pairs come in the order of `np.triu_indices(fields, 1)`, which is TorchRec's.

    Args:
        vectors: A [batch, fields, dim] array, or a list of such arrays and of [batch, dim] ones,
            which are a field each. A list saves the copy that stacking would make.
    """
    if isinstance(vectors, Mapping):
        raise TypeError("pairwise_dots needs the fields in order: pass list(vectors.values()).")
    given = [jnp.asarray(x) for x in (vectors if isinstance(vectors, list | tuple) else [vectors])]
    shapes = [x.shape for x in given]
    ranks = (2, 3) if isinstance(vectors, list | tuple) else (3,)
    if any(len(s) not in ranks for s in shapes) or len({(s[0], s[-1]) for s in shapes}) != 1:
        raise ValueError(
            "pairwise_dots takes a [batch, fields, dim] array, or a list of [batch, dim] and "
            f"[batch, fields, dim] arrays with one batch and one dim, but got the shapes {shapes}."
        )
    if not jnp.issubdtype(dtype := jnp.result_type(*given), jnp.floating):
        raise TypeError(f"pairwise_dots takes floating-point vectors, not {dtype}.")
    parts = [(x[:, None] if x.ndim == 2 else x).astype(dtype) for x in given]
    if dtype == jnp.float32 and _library.load().lanes:
        return _dots(*parts)
    return _portable(*parts)[0]


@functools.lru_cache(maxsize=8)
def _pairs(fields: int) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """Each pair's two fields; and by those, its number from 1, with 0 on the diagonal.

    They are large for many fields, and the planner traces a model many times.
    """
    first, second = (own.astype(np.int32) for own in np.triu_indices(fields, 1))
    numbers = np.zeros((fields, fields), np.int32)
    numbers[first, second] = numbers[second, first] = np.arange(1, len(first) + 1)
    return first, second, numbers


def _portable(*parts: Array) -> list[Array]:
    x = jnp.concatenate(parts, 1)
    first, second, _ = _pairs(x.shape[1])
    return [jnp.einsum("bid,bjd->bij", x, x)[:, first, second]]


def _portable_gradient(given: Array, *parts: Array) -> list[Array]:
    x = jnp.concatenate(parts, 1)
    # A gather, since the scatter that autodiff would make is slow. The diagonal reads a zero.
    symmetric = jnp.pad(given, ((0, 0), (1, 0)))[:, _pairs(x.shape[1])[2]]
    return jnp.split(symmetric @ x, list(accumulate(p.shape[1] for p in parts[:-1])), 1)


def _native(*parts: Array) -> list[Array]:
    fields = sum(part.shape[1] for part in parts)
    shape = jax.ShapeDtypeStruct((len(parts[0]), fields * (fields - 1) // 2), jnp.float32)
    return [jax.ffi.ffi_call("oarlock_dots", shape)(*parts, lanes=_lanes())]


def _native_gradient(given: Array, *parts: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("oarlock_dots_gradient", parts)(given, *parts, lanes=_lanes())


def _lanes() -> np.int32:
    return np.int32(_library.load().lanes)


_forward = Fused("pairwise_dots", _native, _portable)
_backward = Fused("pairwise_dots_gradient", _native_gradient, _portable_gradient)


@jax.custom_vjp
def _dots(*parts: Array) -> Array:
    return _forward(*parts)[0]


_dots.defvjp(
    lambda *parts: (_forward(*parts)[0], parts),
    lambda parts, given: tuple(_backward(given, *parts)),
)
