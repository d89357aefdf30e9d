"""The network of runs and exports in format version 1: one DeepFM, with numbers in buckets."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Version1(eqx.Module):
    """Each field's vector has `dim` factors and then its linear weight."""

    weights: list[Array]
    biases: list[Array]

    def __init__(
        self,
        key: Array,
        fields: int,
        dim: int,
        hidden: Sequence[int],
        base_logit: float | Array = 0.0,
    ) -> None:
        shapes = list(pairwise([fields * dim, *hidden, 1]))
        keys = jax.random.split(key, len(shapes))
        draw = jax.nn.initializers.glorot_uniform()
        self.weights = [draw(k, shape, jnp.float32) for k, shape in zip(keys, shapes, strict=True)]
        self.biases = [jnp.zeros(width, jnp.float32) for width in hidden]
        self.biases.append(jnp.full(1, base_logit, jnp.float32))

    def __call__(self, inputs: Mapping[str, Any]) -> Array:
        """Logits of shape [batch, 1, 1], as `Network` gives them."""
        vectors = inputs["vectors"]["views"]
        factors, linear = vectors[..., :-1], vectors[..., -1]
        # The sum over all pairs, in linear time.
        pairs = 0.5 * (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1)
        x = lax.collapse(factors, 1)
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = jax.nn.relu(x @ weight + bias[None])
        logits = linear.sum(1) + pairs + (x @ self.weights[-1])[:, 0] + self.biases[-1][0]
        return logits[:, None, None]

    def shifted(self, offset: float) -> "Version1":
        """With `offset` added to every logit."""
        bias = np.asarray(self.biases[-1]) + np.float32(offset)
        return eqx.tree_at(lambda own: own.biases[-1], self, bias)
