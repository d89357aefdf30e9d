"""Each tower against its paper's formula, a row at a time."""

from itertools import combinations

import jax
import numpy as np
import pytest

from oarlock.models.ranking._interactions import TOWERS

FIELDS, DIM, HIDDEN, BATCH = 4, 3, (5, 6), 7


def mlp(own, x):
    for weight, bias in zip(own.weights[:-1], own.biases, strict=True):
        x = np.maximum(weight @ x + bias, 0)
    return own.weights[-1] @ x


def fm(own, x):
    return (1 + own.mixing) @ sum(a * b for a, b in combinations(x, 2))


def deepfm(own, x):
    return fm(own.pairs, x) + mlp(own.mlp, x.ravel())


def dlrm(own, x):
    vectors = [mlp(own.bottom, x.ravel()), *x]
    dots = [a @ b for a, b in combinations(vectors, 2)]
    return mlp(own.mlp, np.r_[vectors[0], dots])


def dcnv2(own, x):
    x = first = x.ravel()
    for down, up, bias in own.crossings:
        x = first * (up @ down @ x + bias) + x
    return mlp(own.mlp, x)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("formula", [fm, deepfm, dlrm, dcnv2])
def test_a_tower_follows_its_formula(formula, outputs):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: TOWERS[formula.__name__](FIELDS, DIM, HIDDEN, outputs))
    tower = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f4"), shapes)
    rows = rng.normal(size=(BATCH, FIELDS, DIM)).astype("f4")
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(type(tower).__call__)(tower, rows.transpose(1, 2, 0)).T
    np.testing.assert_allclose(actual, [formula(tower, x) for x in rows], rtol=1e-4, atol=1e-4)
