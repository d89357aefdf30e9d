"""DLRM's interaction: the dot product of every pair of an example's vectors."""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from oarlock._compat.fused import Fused
from oarlock.embedding.kernels import cpu
from oarlock.embedding.kernels.cpu import library


def pairwise_dots(vectors: ArrayLike | Sequence[ArrayLike]) -> Array:
    """Computes the dot product of every pair of an example's vectors, which is DLRM's interaction.

    On a CPU, float32 vectors go through a C++ kernel, and so does their gradient. Derivatives are
    then in reverse mode only.

    Args:
        vectors: A floating-point [batch, fields, dim] array, or a list of such arrays and of
            [batch, dim] ones, which are one field each. A list saves the copy that stacking makes.

    Returns:
        A [batch, fields * (fields - 1) / 2] array. The pairs are in the order of
        `np.triu_indices(fields, 1)`, which is also TorchRec's.

    Raises:
        TypeError: If the vectors are in a dict, or are not floating point.
        ValueError: If their shapes are not as above, with one batch and one dim.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> user, item, query = jnp.array([[[1.0, 2.0]], [[3.0, 4.0]], [[0.0, 1.0]]])
        >>> ol.pairwise_dots([user, item, query]).tolist()
        [[11.0, 2.0, 4.0]]
    """
    parts = _checked_parts(vectors)
    if parts[0].dtype == jnp.float32 and library.load().is_loaded:
        return _fused_dots(*parts)
    return _xla_dots(*parts)[0]


def _checked_parts(vectors: ArrayLike | Sequence[ArrayLike]) -> list[Array]:
    """Returns the vectors as [batch, fields, dim] arrays of one floating-point type."""
    if isinstance(vectors, Mapping):
        raise TypeError("pairwise_dots needs the fields in order: pass list(vectors.values()).")
    if isinstance(vectors, list | tuple):
        arrays = [jnp.asarray(part) for part in vectors]
        ranks = {2, 3}
    else:
        arrays = [jnp.asarray(vectors)]
        ranks = {3}
    shapes = [array.shape for array in arrays]
    has_right_ranks = all(len(shape) in ranks for shape in shapes)
    if not has_right_ranks or len({(shape[0], shape[-1]) for shape in shapes}) != 1:
        raise ValueError(
            "pairwise_dots takes a [batch, fields, dim] array, or a list of [batch, dim] and "
            f"[batch, fields, dim] arrays with one batch and one dim, but got the shapes {shapes}."
        )
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"pairwise_dots takes floating-point vectors, not {dtype}.")
    return [(array[:, None] if array.ndim == 2 else array).astype(dtype) for array in arrays]


class _Pairs(NamedTuple):
    #: The two fields of each pair.
    first: NDArray[np.int32]
    second: NDArray[np.int32]
    #: [fields, fields]: the number of the pair of two fields, from 1, and 0 on the diagonal.
    numbers: NDArray[np.int32]


# These are large for many fields, and the planner traces a model many times.
@functools.lru_cache(maxsize=8)
def _pairs(fields: int) -> _Pairs:
    first, second = (indices.astype(np.int32) for indices in np.triu_indices(fields, 1))
    numbers = np.zeros((fields, fields), np.int32)
    numbers[first, second] = numbers[second, first] = np.arange(1, len(first) + 1)
    return _Pairs(first, second, numbers)


def _xla_dots(*parts: Array) -> list[Array]:
    vectors = jnp.concatenate(parts, 1)
    pairs = _pairs(vectors.shape[1])
    return [jnp.einsum("bid,bjd->bij", vectors, vectors)[:, pairs.first, pairs.second]]


def _xla_dots_gradient(cotangent: Array, *parts: Array) -> list[Array]:
    vectors = jnp.concatenate(parts, 1)
    # This gather builds each example's symmetric matrix, with the padded zero on its diagonal.
    # Autodiff would use a scatter, which is slow.
    symmetric = jnp.pad(cotangent, ((0, 0), (1, 0)))[:, _pairs(vectors.shape[1]).numbers]
    boundaries = list(accumulate(part.shape[1] for part in parts[:-1]))
    return jnp.split(symmetric @ vectors, boundaries, 1)


_forward = Fused("pairwise_dots", cpu.pairwise_dots, _xla_dots)
_backward = Fused("pairwise_dots_gradient", cpu.pairwise_dots_gradient, _xla_dots_gradient)


@jax.custom_vjp
def _fused_dots(*parts: Array) -> Array:
    return _forward(*parts)[0]


_fused_dots.defvjp(
    lambda *parts: (_forward(*parts)[0], parts),
    lambda parts, cotangent: tuple(_backward(cotangent, *parts)),
)
