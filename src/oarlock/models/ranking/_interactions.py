"""How each ready model lets its fields interact.

A tower takes vectors of shape [fields, dim, batch] to outputs of shape [outputs, batch]. As it is
built, each weight holds the deviation that it is to be drawn with.
"""

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock.embedding import pairwise_dots

_CROSS_LAYERS, _CROSS_RANK = 2, 32


def _glorot(outputs: int, inputs: int) -> Array:
    return jnp.full((outputs, inputs), (2 / (outputs + inputs)) ** 0.5)


class Mlp(eqx.Module):
    weights: list[Array]
    biases: list[Array]

    def __init__(self, widths: Sequence[int]) -> None:
        self.weights = [_glorot(after, before) for before, after in pairwise(widths)]
        self.biases = [jnp.zeros(width) for width in widths[1:-1]]

    def __call__(self, x: Array) -> Array:
        for weight, bias in zip(self.weights, self.biases, strict=False):
            x = jax.nn.relu(weight @ x + bias[:, None])
        return self.weights[-1] @ x


class Fm(eqx.Module):
    """Rendle, 2010: the products of all pairs of fields, summed in linear time."""

    mixing: Array

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], outputs: int) -> None:
        self.mixing = jnp.full((outputs, dim), float(outputs > 1))

    def __call__(self, x: Array) -> Array:
        return (1 + self.mixing) @ (0.5 * (x.sum(0) ** 2 - (x**2).sum(0)))


class DeepFm(eqx.Module):
    """Guo et al., 2017: those products, and an MLP over the same vectors."""

    pairs: Fm
    mlp: Mlp

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], outputs: int) -> None:
        self.pairs = Fm(fields, dim, hidden, outputs)
        self.mlp = Mlp([fields * dim, *hidden, outputs])

    def __call__(self, x: Array) -> Array:
        return self.pairs(x) + self.mlp(lax.collapse(x, 0, 2))


class Dlrm(eqx.Module):
    """Naumov et al., 2019: an MLP over each pair's dot product and a summary of the fields."""

    bottom: Mlp
    mlp: Mlp

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], outputs: int) -> None:
        self.bottom = Mlp([fields * dim, *hidden[:1], dim])
        self.mlp = Mlp([dim + fields * (fields + 1) // 2, *hidden, outputs])

    def __call__(self, x: Array) -> Array:
        summary = self.bottom(lax.collapse(x, 0, 2))
        dots = pairwise_dots([summary.T, x.transpose(2, 0, 1)])
        return self.mlp(jnp.concatenate([summary, dots.T]))


class DcnV2(eqx.Module):
    """Wang et al., 2021: low-rank cross layers, with an MLP stacked on them."""

    crossings: list[tuple[Array, Array, Array]]
    mlp: Mlp

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], outputs: int) -> None:
        width = fields * dim
        rank = min(_CROSS_RANK, width)
        self.crossings = [
            (_glorot(rank, width), _glorot(width, rank), jnp.zeros(width))
            for _ in range(_CROSS_LAYERS)
        ]
        self.mlp = Mlp([width, *hidden, outputs])

    def __call__(self, x: Array) -> Array:
        x = first = lax.collapse(x, 0, 2)
        for down, up, bias in self.crossings:
            x = x + first * (up @ (down @ x) + bias[:, None])
        return self.mlp(x)


TOWERS = {"linear": None, "fm": Fm, "deepfm": DeepFm, "dlrm": Dlrm, "dcnv2": DcnV2}
