"""What is particular to the CUDA kernels: slices, many segments, and wild input.

They run on a GPU where there is one, and on the emulator on a CPU.
"""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding.kernels.cuda import CudaKernels
from tests.embedding.helpers import wide
from tests.embedding.test_properties import train_beside_oracle
from tests.oracle import OPTIMIZERS
from tests.training.models import assert_equal, click_batches, clicks, contents

pytestmark = [
    pytest.mark.backends("cpu", "gpu"),
    pytest.mark.parametrize("kernels", ["cuda", "cuda-reversed"], indirect=True),
]


def zero_tables(kernels, count, rows, dim, optimizer):
    tables = [ol.Table(f"t{i:03}", rows, dim, optimizer) for i in range(count)]
    embedding = ol.Embedding([ol.Feature(table, "sum") for table in tables], kernels=kernels)
    zeros = {table.name: np.zeros((rows, dim), np.float32) for table in tables}
    return embedding, embedding.init(jax.random.key(0), weights=zeros)


def tampered(ids, **changes):
    return dataclasses.replace(ids, packed=[ids.packed[0]._replace(**changes)])


@pytest.mark.parametrize(
    ("name", "dim", "precision"),
    [
        ("rowwise-l2", 136, "float32"),
        ("adagrad-l2", 12, "bfloat16"),
        ("adam-non-lazy", 4, "float16"),
        *(wide(name, 64, "float32") for name in OPTIMIZERS),
    ],
)
def test_rows_that_are_read_16_bytes_at_a_time(kernels, name, dim, precision):
    specs = [(0, "weighted", "mean", 30), (0, "single", "sum", 5), (1, "bags", "sqrtn", 7)]
    dtype = jax.numpy.dtype(precision)
    train_beside_oracle(kernels, OPTIMIZERS[name], dim, dtype, (40, 9), specs, 1)


@pytest.mark.parametrize("dim", [8, wide(3), wide(132)])
def test_runs_of_any_length_and_place_take_one_step(kernels, dim):
    """A slice has 32 terms, and 9,000 terms take four rounds."""
    size, rows = 9000, 9000
    rng = np.random.default_rng(0)
    near_edges = [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 511, 512, 513]
    batches = [np.zeros(size, int), np.arange(size), rng.zipf(1.1, size) % rows]
    batches += [np.arange(size) // length for length in (32, 48, 512)]
    batches += [np.repeat(np.arange(500), rng.choice(near_edges, 500))[:size] for _ in range(4)]
    adagrad = ol.optim.Adagrad(1.0, initial_accumulator_value=1.0)
    embedding, state = zero_tables(kernels, 1, rows, dim, adagrad)
    update = jax.jit(embedding.update)
    for batch in batches:
        ids = rng.permutation(batch)
        # Small integers add up exactly, and squaring shows a sum that was applied in parts.
        grads = np.float32(rng.integers(-3, 4, (size, dim)))
        sums = np.zeros((rows, dim), np.float32)
        np.add.at(sums, ids, grads)
        new = update(state, embedding.prepare([ids]), [grads])
        np.testing.assert_array_equal(embedding.slots(new, "t000")["accumulator"], 1 + sums**2)


def test_more_features_than_one_launch_takes(kernels):
    table = ol.Table("t", 50, 4, ol.optim.SGD(1.0))
    embedding = ol.Embedding([ol.Feature(table, "sum")] * 131, kernels=kernels)
    rng = np.random.default_rng(0)
    weights = np.float32(rng.integers(-9, 9, (50, 4)))
    state = embedding.init(jax.random.key(0), weights={"t": weights})
    raw = rng.integers(0, 50, (131, 3))
    ids = embedding.prepare([ol.Bags(values, [2, 0, 1]) for values in raw])
    grads = np.float32(rng.integers(-9, 9, (131, 3, 4)))
    step = jax.jit(lambda s, i, g: (embedding.lookup(s, i), embedding.update(s, i, g)))
    vectors, state = step(state, ids, list(grads))
    pooling = np.float32([[1, 1, 0], [0, 0, 0], [0, 0, 1]])
    np.testing.assert_array_equal(vectors, pooling @ weights[raw])
    expected = weights.copy()
    np.subtract.at(expected, raw, pooling.T @ grads)
    np.testing.assert_array_equal(embedding.weights(state, "t"), expected)


def test_a_run_repeats_bit_for_bit(kernels):
    rng = np.random.default_rng(0)
    embedding, state = zero_tables(kernels, 1, 9000, 8, ol.optim.SGD(1.0))
    ids = embedding.prepare([rng.zipf(1.2, 9000) % 9000])
    grads = [np.float32(rng.normal(size=(9000, 8)))]
    first, *others = (embedding.update(state, ids, grads) for _ in range(3))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)


def test_wild_offsets_reach_no_other_table(kernels):
    """A GPU cannot report them without waiting, so they only have to be harmless."""
    tables = [ol.Table(name, 4, 8, ol.optim.SGD(1.0)) for name in "abc"]
    embedding = ol.Embedding([ol.Feature(table, "sum") for table in tables], kernels=kernels)
    weights = {"a": np.ones((4, 8)), "b": np.zeros((4, 8)), "c": np.ones((4, 8))}
    state = embedding.init(jax.random.key(0), weights=weights)
    ids = embedding.prepare([None, ol.Bags([1, 2, 3], [1, 1, 1]), None])
    rng = np.random.default_rng(0)
    for _ in range(40):
        offsets = rng.choice([-(2**31), -1, 0, 1, 2, 700, 1024, 1025, 2**31 - 1], 4)
        rows = rng.integers(-2, 14, 1024)
        wild = tampered(ids, offsets=np.int32(offsets), rows=np.int32(rows))
        assert not embedding.lookup(state, wild)[1].any()
        new = embedding.update(state, wild, [None, np.ones((3, 8)), None])
        assert all((embedding.weights(new, name) == 1).all() for name in "ac")


def test_a_resumed_trainer_keeps_every_bit(kernels, backend, monkeypatch, tmp_path):
    monkeypatch.setattr(CudaKernels, "is_default", True)
    options = {"rule": OPTIMIZERS["rowwise-l2"], "dtype": "bfloat16", "folder": tmp_path}
    mesh, batches = jax.sharding.Mesh([backend.device], "x"), click_batches([64, 64])
    first, embedding = clicks(mesh, save_every=2, **options)
    first.train(batches, epochs=2)
    shutil.rmtree(tmp_path / "checkpoints" / "4")
    second, _ = clicks(mesh, **options)
    assert second.step == 2
    second.train(batches, epochs=2)
    assert_equal(contents(second, embedding), contents(first, embedding))
