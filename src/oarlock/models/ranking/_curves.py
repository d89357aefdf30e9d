"""The piecewise-linear functions that give each numeric feature its field."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.models.schema import ModelConstants


def embed_numbers(curves: Array, positions: Array, constants: ModelConstants) -> Array:
    """Evaluates each feature's function, and returns the shape [batch, features * width].

    A function is a sum of ramps: one over each piece, and one over the whole range. As the weights
    are its rises, a penalty on them keeps it smooth.

    Args:
        curves: Of shape [features, width, pieces + 2]. The last axis has the rise over each piece,
            the rise over the whole range, and the value for a missing number.
        positions: Of shape [batch, features], from 0 to `pieces`, or NaN if a number is missing.
        constants: The model's.
    """
    pieces = constants.pieces
    at_knots = jnp.einsum("kr,nwr->nkw", _ramps_at_knots(constants), curves)
    # A missing number is on a knot of its own, after the last.
    at = jnp.where(jnp.isnan(positions), pieces + 1, positions)
    values = lax.platform_dependent(
        at_knots, at, cpu=_interpolate_by_gather, default=_interpolate_by_product
    )
    return lax.collapse(values, 1)


def _interpolate_by_gather(at_knots: Array, at: Array) -> Array:
    """Reads the two knots around each position, which is the least work.

    It maps the shapes [features, knots, width] and [batch, features] to [batch, features, width].
    """
    features, knots, width = at_knots.shape
    rows = at_knots.reshape(features * knots, width)
    below = jnp.clip(jnp.floor(at), 0, knots - 2)
    share = (at - below)[:, :, None]
    row = below.astype(jnp.int32) + knots * np.arange(features, dtype=np.int32)[None]
    return (1 - share) * rows.at[row].get(mode="clip") + share * rows.at[row + 1].get(mode="clip")


def _interpolate_by_product(at_knots: Array, at: Array) -> Array:
    """Does the same by weighing all knots.

    A gather's gradient is a scatter, which a GPU adds up in an order that varies between runs.
    """
    knots = np.arange(at_knots.shape[1], dtype=np.float32)
    weights = jnp.maximum(1 - jnp.abs(at[:, :, None] - knots[None, None]), 0)
    return jnp.einsum("bnk,nkw->bnw", weights, at_knots)


def _ramps_at_knots(constants: ModelConstants) -> Array:
    """Returns each ramp at each knot, of shape [knots, ramps]. A ramp has a mean of 0."""
    pieces = constants.pieces
    starts = np.array([*range(pieces), 0])
    lengths = np.array([1] * pieces + [pieces])
    sizes = constants.slope_scale * np.array([1 / math.sqrt(pieces)] * pieces + [1])
    means = 1 - (starts + lengths / 2) / pieces
    knots = np.arange(pieces + 1)[:, None]
    values = np.eye(pieces + 2, dtype=np.float32)
    values[:-1, :-1] = (np.clip((knots - starts) / lengths, 0, 1) - means) * sizes
    return jnp.asarray(values)
