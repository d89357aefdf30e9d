"""The dense part of the ready models: a linear part and a tower, for each member of an ensemble."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray

from oarlock.models.ranking._interactions import TOWERS

#: The penalty on every weight is this over the number of rows, as if its prior variance were the
#: inverse. A field's spread becomes its prior through the scale that its weights are multiplied by.
PENALTY = 100
#: A field's vector is scaled by half as much as its linear weight, within these bounds. A curve has
#: few weights to overfit with. An FM gets a curve's scale at least, since it has no other way to
#: learn a pair whose fields tell nothing alone.
_LEAST_SCALE, _MOST_SCALE, _CURVE_SCALE = 0.5, 3.0, 1.5
#: Of a curve's straight line, and of all its bends together.
_RISE = 2


@dataclass(frozen=True)
class Shape:
    model: str
    #: Of a field's vector, which is followed by a linear weight for each output.
    dim: int
    hidden: tuple[int, ...]
    members: int
    outputs: int
    #: The first slots are each a field, and the others are pooled into bags of these sizes.
    singles: int
    bags: tuple[int, ...]
    curves: int
    pieces: int
    #: For each of the singles, bags, curves and crosses.
    spreads: tuple[float, ...]

    @property
    def fields(self) -> int:
        return self.singles + len(self.bags) + self.curves

    @property
    def width(self) -> int:
        return self.dim + self.outputs

    def scales(self) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
        """The factors on each field's vector, on its linear weight, and on each cross's weight."""
        scales = np.array(self.spreads, np.float32) * np.float32(math.sqrt(PENALTY))
        linear, crossed = scales[: self.fields], scales[self.fields :]
        least = _CURVE_SCALE if self.model == "fm" else _LEAST_SCALE
        of_vectors = np.clip(linear / 2, least, _MOST_SCALE)
        of_vectors[self.fields - self.curves :] = _CURVE_SCALE
        return of_vectors, linear, crossed

    def scales_by_column(self) -> NDArray[np.float32]:
        """For each field, the factor on each column of its table rows."""
        of_vectors, linear, _ = self.scales()
        of_member = np.repeat(np.c_[of_vectors, linear], [self.dim, self.outputs], 1)
        return np.tile(of_member, self.members)


def _drawn(key: Array, deviations: Any) -> Any:
    """In one draw, since a CPU takes half a second to compile each."""
    flat, as_tree = ravel_pytree(jax.tree.map(jnp.float32, deviations))
    return as_tree(flat * jax.random.normal(key, flat.shape, jnp.float32))


class Network(eqx.Module):
    """The members lie side by side in a table's row, so they cost one lookup."""

    shape: Shape = eqx.field(static=True)
    #: For each curve, its rise over each piece and over its whole length, and a missing value's.
    curves: Array
    towers: Any
    bias: Array

    def __init__(self, key: Array, shape: Shape, base: Any = 0.0) -> None:
        self.shape, tower = shape, TOWERS[shape.model]
        curves = jnp.full((shape.curves, shape.members * shape.width, shape.pieces + 2), 0.01)
        sizes = shape.fields, shape.dim, shape.hidden, shape.outputs
        towers = tower and jax.vmap(lambda: tower(*sizes), axis_size=shape.members)()
        self.curves, self.towers = _drawn(key, (curves, towers))
        self.bias = jnp.broadcast_to(jnp.float32(base), (shape.members, shape.outputs))

    def __call__(self, inputs: Mapping[str, Any]) -> Array:
        """Outputs of shape [batch, members, outputs].

        Inside, the batch is the last axis. The others are short, and so would leave a CPU's vector
        lanes and an accelerator's tiles mostly empty.
        """
        shape, vectors = self.shape, inputs["vectors"]
        views = jax.lax.collapse(vectors["views"], 1).T
        views = views.reshape(-1, shape.members, shape.width, views.shape[1]).swapaxes(0, 1)
        parts = self._pooled(views, inputs["weights"].T)
        # [members, fields, width, batch]
        fields = jnp.concatenate([*parts, self._along(inputs["positions"].T)], 1)
        of_vectors, linear, crossed = shape.scales()
        outputs = (fields[:, :, shape.dim :] * linear[None, :, None, None]).sum(1)
        outputs += self.bias[..., None]
        if len(crossed):
            outputs += (vectors["crosses"] * crossed[None, :, None]).sum(1).T.reshape(outputs.shape)
        if self.towers is not None:
            factors = fields[:, :, : shape.dim] * of_vectors[None, :, None, None]
            outputs += jax.vmap(lambda tower, x: tower(x))(self.towers, factors)
        return outputs.transpose(2, 0, 1)

    def shifted(self, offset: float) -> "Network":
        """With `offset` added to every output."""
        return eqx.tree_at(lambda own: own.bias, self, np.asarray(self.bias) + np.float32(offset))

    def _pooled(self, views: Array, weights: Array) -> list[Array]:
        singles, ends = self.shape.singles, np.cumsum([0, *self.shape.bags]).tolist()
        weighted = views[:, singles : singles + ends[-1]] * weights[None, :, None]
        bags = [weighted[:, start:end].sum(1, keepdims=True) for start, end in pairwise(ends)]
        return [views[:, :singles], *bags]

    def _along(self, positions: Array) -> Array:
        """A curve is the sum of its rises, so the penalty keeps it smooth."""
        shape, at = self.shape, positions[:, None]
        # The pieces, and then the whole length as one more. Each is 0 on average.
        starts, lengths = np.r_[: shape.pieces, 0, 0], np.r_[[1] * shape.pieces, shape.pieces, 1]
        means = 1 - (starts + lengths / 2) / shape.pieces
        sizes = np.r_[[_RISE / math.sqrt(shape.pieces)] * shape.pieces, _RISE, 0]
        constants = np.array([starts, lengths, means, sizes], np.float32)
        starts, lengths, means, sizes = constants[:, None, :, None]
        rises = (jnp.clip((at - starts) / lengths, 0, 1) - means) * sizes
        along = self.curves @ jnp.where(jnp.isnan(at), np.float32(sizes == 0), rises)
        return along.reshape(shape.curves, shape.members, shape.width, at.shape[2]).swapaxes(0, 1)
