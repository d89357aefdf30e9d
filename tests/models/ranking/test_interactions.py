"""Each network against its paper's formula, a row at a time."""

from itertools import combinations

import jax
import numpy as np
import pytest

from oarlock.models.ranking.layout import Input
from oarlock.models.ranking.network import Network, NetworkSpec
from oarlock.models.schema import ModelConstants

BATCH, PIECES = 7, 4


def padded(x):
    widest = max(map(len, x))
    return [np.pad(vector, (0, widest - len(vector))) for vector in x]


def mlp(module, x):
    for weight, bias in zip(module.weights[:-1], module.biases, strict=True):
        x = np.maximum(weight @ x + bias, 0)
    return module.weights[-1] @ x


def fm(module, x):
    return (1 + module.mixing) @ sum(a * b for a, b in combinations(padded(x), 2))


def deepfm(module, x):
    return fm(module.pairs, x) + mlp(module.mlp, np.concatenate(x))


def dlrm(module, x):
    vectors = [mlp(module.bottom, np.concatenate(x)), *padded(x)]
    dots = [a @ b for a, b in combinations(vectors, 2)]
    return mlp(module.mlp, np.r_[vectors[0], dots])


def dcnv2(module, x):
    x = first = np.concatenate(x)
    for down, up, bias in module.crossings:
        x = first * (up @ down @ x + bias) + x
    return mlp(module.mlp, x)


def linear(module, x):
    return 0


def curve(rises, position):
    """The sum of the ramps, each less its mean."""
    if np.isnan(position):
        return rises[:, -1]
    starts = np.arange(PIECES)
    steps = np.clip(position - starts, 0, 1) - (PIECES - 0.5 - starts) / PIECES
    return 2 * (rises[:, :PIECES] @ steps / PIECES**0.5 + rises[:, -2] * (position / PIECES - 0.5))


@pytest.mark.parametrize(
    ("members", "outputs", "dims"), [(1, 1, [3, 3, 2, 1]), (2, 3, [2, 2, 3, 3])], ids=str
)
@pytest.mark.parametrize("formula", [linear, fm, deepfm, dlrm, dcnv2])
def test_a_network_follows_its_formula(formula, members, outputs, dims):
    rng = np.random.default_rng(0)
    *dims, numeric_dim = [0] * len(dims) if formula is linear else dims
    inputs = tuple(
        Input(n, f"f{n}", f"f{n}", f"stack{dim}", dim, range(n, n + 1), None, 1)
        for n, dim in enumerate(dims)
    )
    stds = 0.3, 0.1, 0.02, 0.2, 0.05
    constants = ModelConstants(pieces=PIECES)
    spec = NetworkSpec(
        formula.__name__, (5, 6), members, outputs, inputs, 2, numeric_dim, stds, constants
    )
    shapes = jax.eval_shape(lambda: Network(jax.random.key(0), spec))
    network = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), shapes)
    rows = {x.name: rng.normal(size=(BATCH, members * (x.dim + outputs))) for x in inputs}
    positions = rng.uniform(0, PIECES, (BATCH, 2)).astype("f4")
    positions[:3, 0] = 0, PIECES, np.nan
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(Network.__call__)(network, rows, positions)

    scales = spec.scales()
    for row, member in np.ndindex(BATCH, members):
        fields = [x[row] for x in rows.values()] + list(map(curve, network.curves, positions[row]))
        fields = [field.reshape(members, -1)[member] for field in fields]
        vectors = [x[:-outputs] * scale for x, scale in zip(fields, scales.vectors, strict=True)]
        tower = jax.tree.map(lambda x, member=member: x[member], network.towers)
        expected = scales.linear @ [x[-outputs:] for x in fields] + network.bias[member]
        expected += formula(tower, vectors)
        np.testing.assert_allclose(actual[row, member], expected, rtol=2e-4, atol=2e-4)
