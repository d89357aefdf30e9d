"""The dense part of the ready models: everything between the looked-up rows and the outputs.

A *field* is one vector that takes part in the interaction. Each single-valued feature, each bag of
list items and each numeric feature gives one, followed by a linear weight for each output.

A model is an ensemble. Its members lie side by side in each table row, so they cost one lookup.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from numpy.typing import NDArray

from oarlock._base.types import PyTree
from oarlock.models.ranking._interactions import Interaction, InteractionSizes
from oarlock.models.ranking.families import FAMILIES
from oarlock.models.schema import CATEGORICAL, CROSSES, ITEM_WEIGHTS, POSITIONS, ModelConstants

#: The key of a batch under which the looked-up rows are, by table.
VECTORS = "vectors"
_NUMERIC_INITIAL_STD = 0.01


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
        dim: The width of a field's vector.
        hidden: The widths of the interaction's hidden layers.
        members: The size of the ensemble.
        outputs: The number of outputs of each member.
        num_single: How many of a row's ids are each a field.
        bag_sizes: How the other ids are grouped into bags, in order.
        num_numeric: The number of numeric features.
        prior_stds: For each field and then for each cross, the size of its effects.
        constants: Those that the model is stored with.
    """

    family: str
    dim: int
    hidden: tuple[int, ...]
    members: int
    outputs: int
    num_single: int
    bag_sizes: tuple[int, ...]
    num_numeric: int
    prior_stds: tuple[float, ...]
    constants: ModelConstants

    @property
    def num_fields(self) -> int:
        return self.num_single + len(self.bag_sizes) + self.num_numeric

    @property
    def member_width(self) -> int:
        """How many columns of a table row each member has."""
        return self.dim + self.outputs

    def scales(self) -> Scales:
        constants = self.constants
        scales = np.array(self.prior_stds, np.float32) * np.float32(math.sqrt(constants.penalty))
        linear = scales[: self.num_fields]
        smallest = constants.min_vector_scale
        if FAMILIES[self.family].has_only_pairs:
            smallest = constants.numeric_vector_scale
        vectors = np.clip(linear / 2, smallest, constants.max_vector_scale)
        vectors[self.num_fields - self.num_numeric :] = constants.numeric_vector_scale
        return Scales(vectors, linear, scales[self.num_fields :])

    def column_scales(self) -> NDArray[np.float32]:
        """Returns each field's factor on each column of a row, as [fields, members * width]."""
        scales = self.scales()
        pairs = np.column_stack([scales.vectors, scales.linear])
        return np.tile(np.repeat(pairs, [self.dim, self.outputs], axis=1), self.members)


class Network(eqx.Module):
    """Adds a bias, the fields' and crosses' linear weights, and the interaction of the vectors.

    The names of the attributes are the names of the weights in checkpoints and exports.

    Attributes:
        curves: Each numeric feature's piecewise-linear function, of shape
            [numeric features, members * member_width, pieces + 2]. The last axis has the rise over
            each piece, the rise over the whole range, and the value for a missing number.
        towers: The members' interactions, stacked along a first axis. A linear model has None.
        bias: Of shape [members, outputs].
    """

    spec: NetworkSpec = eqx.field(static=True)
    curves: Array
    towers: Interaction | None
    bias: Array

    def __init__(self, key: Array, spec: NetworkSpec, bias: ArrayLike = 0.0) -> None:
        self.spec = spec
        shape = spec.num_numeric, spec.members * spec.member_width, spec.constants.pieces + 2
        numeric_stds = jnp.full(shape, _NUMERIC_INITIAL_STD)
        self.curves, self.towers = _draw_normal(key, (numeric_stds, _interaction_stds(spec)))
        self.bias = jnp.broadcast_to(jnp.float32(bias), (spec.members, spec.outputs))

    def __call__(self, batch: Mapping[str, PyTree]) -> Array:
        """Maps a batch of encoded rows, with their VECTORS, to [batch, members, outputs].

        Inside, the batch is the last axis. The others are short, and so would leave a CPU's vector
        lanes and an accelerator's tiles mostly empty.
        """
        spec = self.spec
        scales = spec.scales()
        fields = self._fields(batch)
        outputs = (fields[:, :, spec.dim :] * scales.linear[None, :, None, None]).sum(1)
        outputs += self.bias[..., None]
        if len(scales.crosses):
            cross_effects = batch[VECTORS][CROSSES] * scales.crosses[None, :, None]
            outputs += cross_effects.sum(1).T.reshape(outputs.shape)
        if self.towers is not None:
            vectors = fields[:, :, : spec.dim] * scales.vectors[None, :, None, None]
            outputs += jax.vmap(lambda interaction, x: interaction(x))(self.towers, vectors)
        return outputs.transpose(2, 0, 1)

    def shifted(self, offset: float) -> "Network":
        """Returns a copy with `offset` added to every output."""
        bias = np.asarray(self.bias) + np.float32(offset)
        return eqx.tree_at(lambda network: network.bias, self, bias)

    def _fields(self, batch: Mapping[str, PyTree]) -> Array:
        """Returns all fields, of shape [members, fields, member_width, batch]."""
        spec = self.spec
        rows = jax.lax.collapse(batch[VECTORS][CATEGORICAL], 1).T
        rows = rows.reshape(-1, spec.members, spec.member_width, rows.shape[1]).swapaxes(0, 1)

        bounds = np.cumsum([0, *spec.bag_sizes]).tolist()
        items = rows[:, spec.num_single : spec.num_single + bounds[-1]]
        weighted = items * batch[ITEM_WEIGHTS].T[None, :, None]
        bags = [weighted[:, start:end].sum(1, keepdims=True) for start, end in pairwise(bounds)]
        numeric = self._embed_numbers(batch[POSITIONS].T)
        return jnp.concatenate([rows[:, : spec.num_single], *bags, numeric], axis=1)

    def _embed_numbers(self, positions: Array) -> Array:
        """Piecewise-linear encoding, from [features, batch] to [members, features, width, batch].

        The function is a sum of ramps: one over each piece, and one over the whole range. As the
        weights are its rises, a penalty on them keeps it smooth.
        """
        spec = self.spec
        pieces = spec.constants.pieces
        slope_scale = spec.constants.slope_scale
        # After the ramps comes one of size 0, whose weight is for a missing number.
        starts = np.array([*range(pieces), 0, 0])
        lengths = np.array([1] * pieces + [pieces, 1])
        sizes = np.array([slope_scale / math.sqrt(pieces)] * pieces + [slope_scale, 0])
        means = 1 - (starts + lengths / 2) / pieces
        constants = np.array([starts, lengths, means, sizes], np.float32)
        starts, lengths, means, sizes = constants[:, None, :, None]

        at = positions[:, None]
        ramps = (jnp.clip((at - starts) / lengths, 0, 1) - means) * sizes
        if_missing = (sizes == 0).astype(np.float32)
        embedded = self.curves @ jnp.where(jnp.isnan(at), if_missing, ramps)
        shape = spec.num_numeric, spec.members, spec.member_width, positions.shape[1]
        return embedded.reshape(shape).swapaxes(0, 1)


def _interaction_stds(spec: NetworkSpec) -> Interaction | None:
    """Returns the members' stacked interactions, with a standard deviation for each weight."""
    interaction = FAMILIES[spec.family].interaction_class()
    if interaction is None:
        return None
    sizes = InteractionSizes(spec.num_fields, spec.dim, spec.hidden, spec.outputs, spec.constants)
    return jax.vmap(lambda: interaction(sizes), axis_size=spec.members)()


def _draw_normal(key: Array, stds: PyTree) -> PyTree:
    """Draws all weights at once, since a CPU takes half a second to compile each draw."""
    flat, as_tree = ravel_pytree(jax.tree.map(jnp.float32, stds))
    return as_tree(flat * jax.random.normal(key, flat.shape, jnp.float32))
