"""How each ready model lets the vectors of its features interact.

The names of the modules' fields are the names of the weights in checkpoints and exports.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock.embedding import pairwise_dots
from oarlock.models.schema import ModelConstants


class InteractionSizes(NamedTuple):
    #: The number of vectors in a row of data, and their width.
    fields: int
    dim: int
    #: The widths of the hidden layers of an MLP.
    hidden: Sequence[int]
    outputs: int
    constants: ModelConstants


class Interaction(Protocol):
    """An Equinox module that turns the vectors of a row's features into outputs."""

    def __init__(self, sizes: InteractionSizes) -> None:
        """Sets each weight to the standard deviation that the network will draw it with."""

    def __call__(self, vectors: Array) -> Array:
        """Maps vectors of shape [fields, dim, batch] to outputs of shape [outputs, batch]."""


def _glorot_std(outputs: int, inputs: int) -> Array:
    return jnp.full((outputs, inputs), (2 / (outputs + inputs)) ** 0.5)


def _flatten(vectors: Array) -> Array:
    """Concatenates the vectors, to the shape [fields * dim, batch]."""
    return lax.collapse(vectors, 0, 2)


class Mlp(eqx.Module):
    """ReLU layers from [widths[0], batch] to [widths[-1], batch]. The last layer has no bias."""

    weights: list[Array]
    biases: list[Array]

    def __init__(self, widths: Sequence[int]) -> None:
        self.weights = [_glorot_std(after, before) for before, after in pairwise(widths)]
        self.biases = [jnp.zeros(width) for width in widths[1:-1]]

    def __call__(self, x: Array) -> Array:
        for weight, bias in zip(self.weights[:-1], self.biases, strict=True):
            x = jax.nn.relu(weight @ x + bias[:, None])
        return self.weights[-1] @ x


class Fm(eqx.Module):
    """Rendle, 2010: the dot products of all pairs of vectors, summed in linear time."""

    #: Each output weighs the dimensions by `1 + mixing`.
    mixing: Array

    def __init__(self, sizes: InteractionSizes) -> None:
        # Several outputs must start apart, or they would all get the same sum.
        self.mixing = jnp.full((sizes.outputs, sizes.dim), 1.0 if sizes.outputs > 1 else 0.0)

    def __call__(self, vectors: Array) -> Array:
        return (1 + self.mixing) @ (0.5 * (vectors.sum(0) ** 2 - (vectors**2).sum(0)))


class DeepFm(eqx.Module):
    """Guo et al., 2017: an FM, plus an MLP over the same vectors."""

    pairs: Fm
    mlp: Mlp

    def __init__(self, sizes: InteractionSizes) -> None:
        self.pairs = Fm(sizes)
        self.mlp = Mlp([sizes.fields * sizes.dim, *sizes.hidden, sizes.outputs])

    def __call__(self, vectors: Array) -> Array:
        return self.pairs(vectors) + self.mlp(_flatten(vectors))


class Dlrm(eqx.Module):
    """Naumov et al., 2019: an MLP over each pair's dot product and a summary of the vectors."""

    bottom: Mlp
    mlp: Mlp

    def __init__(self, sizes: InteractionSizes) -> None:
        # The summary is one more vector among the pairs.
        num_pairs = sizes.fields * (sizes.fields + 1) // 2
        self.bottom = Mlp([sizes.fields * sizes.dim, *sizes.hidden[:1], sizes.dim])
        self.mlp = Mlp([sizes.dim + num_pairs, *sizes.hidden, sizes.outputs])

    def __call__(self, vectors: Array) -> Array:
        summary = self.bottom(_flatten(vectors))
        dots = pairwise_dots([summary.T, vectors.transpose(2, 0, 1)])
        return self.mlp(jnp.concatenate([summary, dots.T]))


class DcnV2(eqx.Module):
    """Wang et al., 2021: low-rank cross layers, with an MLP stacked on them."""

    #: For each cross layer, its projection down to the rank, the one back up, and its bias.
    crossings: list[tuple[Array, Array, Array]]
    mlp: Mlp

    def __init__(self, sizes: InteractionSizes) -> None:
        width = sizes.fields * sizes.dim
        rank = min(sizes.constants.cross_rank, width)
        self.crossings = [
            (_glorot_std(rank, width), _glorot_std(width, rank), jnp.zeros(width))
            for _ in range(sizes.constants.cross_layers)
        ]
        self.mlp = Mlp([width, *sizes.hidden, sizes.outputs])

    def __call__(self, vectors: Array) -> Array:
        x = inputs = _flatten(vectors)
        for down, up, bias in self.crossings:
            x = x + inputs * (up @ (down @ x) + bias[:, None])
        return self.mlp(x)
