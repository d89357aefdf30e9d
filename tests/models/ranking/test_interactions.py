"""Each interaction against its paper's formula, a row at a time."""

from itertools import combinations

import jax
import numpy as np
import pytest

from oarlock.models.ranking._interactions import InteractionSizes
from oarlock.models.ranking.families import FAMILIES
from oarlock.models.schema import ModelConstants

FIELDS, DIM, HIDDEN, BATCH = 4, 3, (5, 6), 7


def mlp(module, x):
    for weight, bias in zip(module.weights[:-1], module.biases, strict=True):
        x = np.maximum(weight @ x + bias, 0)
    return module.weights[-1] @ x


def fm(module, x):
    return (1 + module.mixing) @ sum(a * b for a, b in combinations(x, 2))


def deepfm(module, x):
    return fm(module.pairs, x) + mlp(module.mlp, x.ravel())


def dlrm(module, x):
    vectors = [mlp(module.bottom, x.ravel()), *x]
    dots = [a @ b for a, b in combinations(vectors, 2)]
    return mlp(module.mlp, np.r_[vectors[0], dots])


def dcnv2(module, x):
    x = first = x.ravel()
    for down, up, bias in module.crossings:
        x = first * (up @ down @ x + bias) + x
    return mlp(module.mlp, x)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("formula", [fm, deepfm, dlrm, dcnv2])
def test_an_interaction_follows_its_formula(formula, outputs):
    rng = np.random.default_rng(0)
    sizes = InteractionSizes(FIELDS, DIM, HIDDEN, outputs, ModelConstants())
    shapes = jax.eval_shape(lambda: FAMILIES[formula.__name__].interaction_class()(sizes))
    interaction = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f4"), shapes)
    rows = rng.normal(size=(BATCH, FIELDS, DIM)).astype("f4")
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(type(interaction).__call__)(interaction, rows.transpose(1, 2, 0)).T
    np.testing.assert_allclose(
        actual, [formula(interaction, x) for x in rows], rtol=1e-4, atol=1e-4
    )
