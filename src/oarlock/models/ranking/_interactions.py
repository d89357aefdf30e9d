"""How each ready model lets the vectors of its features interact.

The names of the modules' fields are the names of the weights in checkpoints and exports.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oarlock.embedding import pairwise_dots
from oarlock.models.ranking._fields import FieldColumns, Fields
from oarlock.models.schema import ModelConstants


class InteractionSizes(NamedTuple):
    #: The number of vectors in a row of data, the width of the widest, and the sum of the widths.
    fields: int
    dim: int
    components: int
    #: The widths of the hidden layers of an MLP.
    hidden: Sequence[int]
    outputs: int
    constants: ModelConstants


class Interaction(Protocol):
    """An Equinox module that turns the vectors of a row's features into outputs.

    What is linear in the vectors goes through `projection`. The network then needs one product with
    them for all its parts, and one for their gradient.
    """

    def __init__(self, sizes: InteractionSizes) -> None:
        """Sets each weight to the standard deviation that the network will draw it with."""

    def projection(self, layout: FieldColumns) -> ArrayLike:
        """Returns a matrix of shape [n, components], to multiply each row's vectors with."""

    def __call__(self, projected: Array, fields: Fields) -> Array:
        """Maps those products, of shape [batch, n], to outputs of shape [batch, outputs]."""


def _glorot_std(outputs: int, inputs: int) -> Array:
    return jnp.full((outputs, inputs), (2 / (outputs + inputs)) ** 0.5)


class Mlp(eqx.Module):
    """ReLU layers from [batch, widths[0]] to [batch, widths[-1]]. The last layer has no bias."""

    weights: list[Array]
    biases: list[Array]

    def __init__(self, widths: Sequence[int]) -> None:
        self.weights = [_glorot_std(after, before) for before, after in pairwise(widths)]
        self.biases = [jnp.zeros(width) for width in widths[1:-1]]

    def __call__(self, x: Array) -> Array:
        return self.after_first_product(x @ self.weights[0].T)

    def after_first_product(self, x: Array) -> Array:
        for weight, bias in zip(self.weights[1:], self.biases, strict=True):
            x = jax.nn.relu(x + bias[None]) @ weight.T
        return x


class Fm(eqx.Module):
    """Rendle, 2010: the dot products of all pairs of vectors, summed in linear time."""

    #: Each output weighs the dimensions by `1 + mixing`.
    mixing: Array

    def __init__(self, sizes: InteractionSizes) -> None:
        # Several outputs must start apart, or they would all get the same sum.
        self.mixing = jnp.full((sizes.outputs, sizes.dim), 1.0 if sizes.outputs > 1 else 0.0)

    def projection(self, layout: FieldColumns) -> ArrayLike:
        return layout.vector_sum()

    def __call__(self, projected: Array, fields: Fields) -> Array:
        return (jnp.square(projected) - fields.squares) @ (0.5 * (1 + self.mixing)).T


class DeepFm(eqx.Module):
    """Guo et al., 2017: an FM, plus an MLP over the same vectors."""

    pairs: Fm
    mlp: Mlp

    def __init__(self, sizes: InteractionSizes) -> None:
        self.pairs = Fm(sizes)
        self.mlp = Mlp([sizes.components, *sizes.hidden, sizes.outputs])

    def projection(self, layout: FieldColumns) -> ArrayLike:
        return jnp.concatenate([self.mlp.weights[0], self.pairs.projection(layout)])

    def __call__(self, projected: Array, fields: Fields) -> Array:
        hidden, sums = jnp.split(projected, [len(self.mlp.weights[0])], axis=1)
        return self.pairs(sums, fields) + self.mlp.after_first_product(hidden)


class Dlrm(eqx.Module):
    """Naumov et al., 2019: an MLP over each pair's dot product and a summary of the vectors."""

    bottom: Mlp
    mlp: Mlp

    def __init__(self, sizes: InteractionSizes) -> None:
        # The summary is one more vector among the pairs.
        num_pairs = sizes.fields * (sizes.fields + 1) // 2
        self.bottom = Mlp([sizes.components, *sizes.hidden[:1], sizes.dim])
        self.mlp = Mlp([sizes.dim + num_pairs, *sizes.hidden, sizes.outputs])

    def projection(self, layout: FieldColumns) -> ArrayLike:
        return self.bottom.weights[0]

    def __call__(self, projected: Array, fields: Fields) -> Array:
        summary = self.bottom.after_first_product(projected)
        dots = pairwise_dots([summary, fields.vectors()])
        return self.mlp(jnp.concatenate([summary, dots], axis=1))


class DcnV2(eqx.Module):
    """Wang et al., 2021: low-rank cross layers, with an MLP stacked on them."""

    #: For each cross layer, its projection down to the rank, the one back up, and its bias.
    crossings: list[tuple[Array, Array, Array]]
    mlp: Mlp

    def __init__(self, sizes: InteractionSizes) -> None:
        width = sizes.components
        rank = min(sizes.constants.cross_rank, width)
        self.crossings = [
            (_glorot_std(rank, width), _glorot_std(width, rank), jnp.zeros(width))
            for _ in range(sizes.constants.cross_layers)
        ]
        self.mlp = Mlp([width, *sizes.hidden, sizes.outputs])

    def projection(self, layout: FieldColumns) -> ArrayLike:
        return self.crossings[0][0]

    def __call__(self, projected: Array, fields: Fields) -> Array:
        x = inputs = fields.components()
        for number, (down, up, bias) in enumerate(self.crossings):
            low_rank = projected if number == 0 else x @ down.T
            x = x + inputs * (low_rank @ up.T + bias[None])
        return self.mlp(x)
