"""Both ways to evaluate a curve, against NumPy. A CPU takes only the first in a model."""

import jax
import numpy as np
import pytest

from oarlock.models.ranking import _curves

FEATURES, KNOTS, WIDTH, BATCH = 3, 6, 4, 40


@pytest.fixture(params=[_curves._interpolate_by_gather, _curves._interpolate_by_product])
def interpolate(request):
    with jax.default_matmul_precision("highest"):
        yield jax.jit(request.param)


@pytest.fixture
def positions():
    """Random positions, and every knot. The last knot is that of a missing number."""
    at = np.random.default_rng(0).uniform(0, KNOTS - 2, (BATCH, FEATURES)).astype("f4")
    at[:KNOTS] = np.arange(KNOTS)[:, None]
    return at


def test_a_curve_is_linear_between_its_knots(interpolate, positions):
    at_knots = np.random.default_rng(1).normal(size=(FEATURES, KNOTS, WIDTH)).astype("f4")
    actual = np.asarray(interpolate(at_knots, positions))
    for feature, column in np.ndindex(FEATURES, WIDTH):
        expected = np.interp(positions[:, feature], range(KNOTS), at_knots[feature, :, column])
        np.testing.assert_allclose(actual[:, feature, column], expected, atol=1e-6)


def test_the_knots_around_a_position_share_its_gradient(interpolate, positions):
    upstream = np.random.default_rng(2).normal(size=(BATCH, FEATURES, WIDTH)).astype("f4")
    at_knots = np.zeros((FEATURES, KNOTS, WIDTH), "f4")
    actual = np.asarray(jax.grad(lambda x: (interpolate(x, positions) * upstream).sum())(at_knots))
    for feature, knot in np.ndindex(FEATURES, KNOTS):
        shares = np.interp(positions[:, feature], range(KNOTS), np.eye(KNOTS)[knot])
        np.testing.assert_allclose(actual[feature, knot], shares @ upstream[:, feature], atol=1e-5)
