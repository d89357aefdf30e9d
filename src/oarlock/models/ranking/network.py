"""The dense part of the ready models: everything between the looked-up rows and the outputs.

A *field* is one vector that takes part in the interaction, followed by a linear weight for each
output. Each categorical feature gives one, or one for each position if it is a sequence, and so
does each numeric feature.

A model is an ensemble. Its members lie side by side in each table row, so they cost one lookup.
"""

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from numpy.typing import NDArray

from oarlock._base.types import PyTree
from oarlock.models.ranking._curves import embed_numbers
from oarlock.models.ranking._fields import FieldColumns, Fields, pad_vectors
from oarlock.models.ranking._interactions import Interaction, InteractionSizes
from oarlock.models.ranking.families import FAMILIES
from oarlock.models.ranking.layout import Input
from oarlock.models.schema import CROSSES, ModelConstants

_NUMERIC_INITIAL_STD = 0.01


class _Rows(NamedTuple):
    """One or more fields of a batch, with all members of each field side by side."""

    values: Array
    dim: int


class Scales(NamedTuple):
    """The factors that weights are multiplied by, so that one penalty gives each its own prior."""

    #: For each field's vector, for its linear weights, and for each cross's weights.
    vectors: NDArray[np.float32]
    linear: NDArray[np.float32]
    crosses: NDArray[np.float32]


@dataclass(frozen=True)
class NetworkSpec:
    """All that defines a network besides its weights.

    Attributes:
        family: A key of `FAMILIES`.
        hidden: The widths of the interaction's hidden layers.
        members: The size of the ensemble.
        outputs: The number of outputs of each member.
        inputs: The categorical features, in the order of their fields.
        num_numeric: The number of numeric features, whose fields come last.
        numeric_dim: The width of their vectors.
        prior_stds: For each field and then for each cross, the size of its effects.
        constants: Those that the model is stored with.
    """

    family: str
    hidden: tuple[int, ...]
    members: int
    outputs: int
    inputs: tuple[Input, ...]
    num_numeric: int
    numeric_dim: int
    prior_stds: tuple[float, ...]
    constants: ModelConstants

    @property
    def dims(self) -> list[int]:
        """The width of each field's vector."""
        categorical = [given.dim for given in self.inputs for _ in range(given.fields)]
        return categorical + [self.numeric_dim] * self.num_numeric

    def scales(self) -> Scales:
        constants = self.constants
        num_fields = len(self.dims)
        scales = np.array(self.prior_stds, np.float32) * np.float32(math.sqrt(constants.penalty))
        linear = scales[:num_fields]
        smallest = constants.min_vector_scale
        if FAMILIES[self.family].has_only_pairs:
            smallest = constants.numeric_vector_scale
        vectors = np.clip(linear / 2, smallest, constants.max_vector_scale)
        vectors[num_fields - self.num_numeric :] = constants.numeric_vector_scale
        return Scales(vectors, linear, scales[num_fields:])

    def column_scales(self) -> list[NDArray[np.float32]]:
        """Returns each field's factor on each column of a row of its table."""
        scales = self.scales()
        return [
            np.tile(np.repeat([vector, linear], [dim, self.outputs]), self.members)
            for vector, linear, dim in zip(scales.vectors, scales.linear, self.dims, strict=True)
        ]


class Network(eqx.Module):
    """Adds a bias, the fields' and crosses' linear weights, and the interaction of the vectors.

    The names of the attributes are the names of the weights in checkpoints and exports.

    Attributes:
        curves: Each numeric feature's piecewise-linear function, as `embed_numbers` takes them.
        towers: The members' interactions, stacked along a first axis. A linear model has None.
        bias: Of shape [members, outputs].
    """

    spec: NetworkSpec = eqx.field(static=True)
    curves: Array
    towers: Interaction | None
    bias: Array

    def __init__(self, key: Array, spec: NetworkSpec, bias: ArrayLike = 0.0) -> None:
        self.spec = spec
        width = spec.members * (spec.numeric_dim + spec.outputs)
        shape = spec.num_numeric, width, spec.constants.pieces + 2
        numeric_stds = jnp.full(shape, _NUMERIC_INITIAL_STD)
        self.curves, self.towers = _draw_normal(key, (numeric_stds, _interaction_stds(spec)))
        self.bias = jnp.broadcast_to(jnp.float32(bias), (spec.members, spec.outputs))

    def __call__(self, vectors: Mapping[str, Array], positions: Array) -> Array:
        """Returns the outputs, of shape [batch, members, outputs].

        Args:
            vectors: By name, each categorical feature's pooled rows, of shape [batch, width] or for
                a sequence [batch, length, width]. `CROSSES` has the shape [batch, crosses, width].
            positions: Those of the numeric features, of shape [batch, features].
        """
        parts = [_Rows(vectors[given.name], given.dim) for given in self.spec.inputs]
        return self._outputs(parts, vectors.get(CROSSES), positions)

    def from_stacked(self, vectors: Mapping[str, Array], positions: Array) -> Array:
        """Does the same, given each stack's pooled rows, of shape [batch, fields, width]."""
        dims = {given.stack: given.dim for given in self.spec.inputs}
        parts = [_Rows(vectors[stack], dim) for stack, dim in dims.items()]
        return self._outputs(parts, vectors.get(CROSSES), positions)

    def shifted(self, offset: float) -> "Network":
        """Returns a copy with `offset` added to every output."""
        bias = np.asarray(self.bias) + np.float32(offset)
        return eqx.tree_at(lambda network: network.bias, self, bias)

    def _outputs(self, parts: list[_Rows], crosses: Array | None, positions: Array) -> Array:
        spec = self.spec
        scales = spec.scales()
        layout = FieldColumns(np.array(spec.dims), spec.outputs, scales.vectors, scales.linear)

        def member_outputs(interaction: Interaction | None, matrix: Array, squares: Array) -> Array:
            if interaction is None:
                return matrix @ layout.linear_sum().T
            projection = layout.spread(
                jnp.multiply(interaction.projection(layout), layout.scales[None])
            )
            products = matrix @ jnp.concatenate([projection, layout.linear_sum()]).T
            projected, linear = jnp.split(products, [len(projection)], axis=1)
            return linear + interaction(projected, Fields(matrix, layout, squares))

        if spec.num_numeric:
            numeric = embed_numbers(self.curves, positions, spec.constants)
            parts = [*parts, _Rows(numeric, spec.numeric_dim)]
        matrices = _by_member(parts, spec.members, spec.outputs)
        squares = _summed_squares(parts, layout, spec.members)
        outputs = jax.vmap(member_outputs, (0, 0, 1), 1)(self.towers, matrices, squares)
        outputs += self.bias[None]
        if crosses is not None:
            outputs += (crosses * scales.crosses[None, :, None]).sum(1).reshape(outputs.shape)
        return outputs


def _by_member(parts: Sequence[_Rows], members: int, outputs: int) -> Array:
    """Returns each member's fields side by side, of shape [members, batch, columns]."""
    if members == 1:
        return jnp.concatenate([lax.collapse(part.values, 1) for part in parts], axis=1)[None]
    runs = []
    for dim, run in itertools.groupby(parts, key=lambda part: part.dim):
        rows = jnp.concatenate([lax.collapse(part.values, 1) for part in run], axis=1)
        by_member = rows.reshape(rows.shape[0], -1, members, dim + outputs).transpose(2, 0, 1, 3)
        runs.append(lax.collapse(by_member, 2))
    return jnp.concatenate(runs, axis=2)


def _summed_squares(parts: Sequence[_Rows], layout: FieldColumns, members: int) -> Array:
    """Adds up the squares of the scaled vectors, and returns the shape [batch, members, dim].

    It works on the parts, where a field's values are contiguous. In the matrix they are not, and
    each field's gradient would have to collect them a second time.
    """
    factors = np.square(layout.vector_scales)
    by_dim: dict[int, list[Array]] = collections.defaultdict(list)
    first = 0
    for values, dim in parts:
        rows = values.reshape(values.shape[0], -1, members * (dim + layout.outputs))
        last = first + rows.shape[1]
        by_dim[dim].append((jnp.square(rows) * factors[None, first:last, None]).sum(1))
        first = last
    padded = []
    for dim, squares in by_dim.items():
        total = functools.reduce(jnp.add, squares).reshape(-1, members, dim + layout.outputs)
        padded.append(pad_vectors(total[:, :, :dim], layout.dim - dim))
    return functools.reduce(jnp.add, padded)


def _interaction_stds(spec: NetworkSpec) -> Interaction | None:
    """Returns the members' stacked interactions, with a standard deviation for each weight."""
    interaction = FAMILIES[spec.family].interaction_class()
    if interaction is None:
        return None
    dims = spec.dims
    sizes = InteractionSizes(
        len(dims), max(dims), sum(dims), spec.hidden, spec.outputs, spec.constants
    )
    return jax.vmap(lambda: interaction(sizes), axis_size=spec.members)()


def _draw_normal(key: Array, stds: PyTree) -> PyTree:
    """Draws all weights at once, since a CPU takes half a second to compile each draw."""
    flat, as_tree = ravel_pytree(jax.tree.map(jnp.float32, stds))
    return as_tree(flat * jax.random.normal(key, flat.shape, jnp.float32))
