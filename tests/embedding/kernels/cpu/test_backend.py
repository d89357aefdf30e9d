"""What is particular to the C++ kernels: safety, determinism, and doing without them."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding import kernels as interface
from oarlock.embedding.kernels.cpu import library
from tests.embedding.helpers import wide
from tests.oracle import OPTIMIZERS, pooling_matrix

pytestmark = pytest.mark.backends("cpu")

TRAIN_AND_HASH = """
import hashlib, jax, numpy as np, oarlock as ol
rng = np.random.default_rng(0)
embedding = ol.Embedding(ol.Feature(ol.Table("t", 5000, 37, ol.optim.Adagrad(0.1, l2=0.1))))
state = embedding.init(jax.random.key(0))
for _ in range(3):
    ids = embedding.prepare(ol.Bags(rng.zipf(1.2, 60_000) % 5000, np.full(6000, 10)))
    state = embedding.update(state, ids, embedding.lookup(state, ids))
print(hashlib.sha256(np.asarray(embedding.weights(state, "t"))).hexdigest())
"""


def tampered(ids, **changes):
    return dataclasses.replace(ids, packed=[ids.packed[0]._replace(**changes)])


def two_tables(kernels):
    tables = [ol.Table(name, 4, 3, ol.optim.Adagrad(1.0, l2=0.1)) for name in "ab"]
    embedding = ol.Embedding([ol.Feature(table, "sum") for table in tables], kernels=kernels)
    return embedding, embedding.init(jax.random.key(0))


@pytest.mark.backends("cpu", "gpu", "tpu")
def test_wild_rows_read_and_write_nothing(kernels):
    embedding, state = two_tables(kernels)
    ids = embedding.prepare([np.zeros(6, int), np.zeros(6, int)])
    # The last of each half is a real row, but of the other table.
    wild = [-1, -(2**31), 2**31 - 1, 8, 2**30, 4, -1, -(2**31), 2**31 - 1, 8, -9, 3]
    ids = tampered(ids, rows=np.int32(wild))
    assert not np.any(embedding.lookup(state, ids))
    new = embedding.update(state, ids, [np.ones((6, 3))] * 2)
    jax.tree.map(np.testing.assert_array_equal, new.storages, state.storages)


@pytest.mark.parametrize("offsets", [[0, 5, 2], [-4, 1, 2], [0, 1, 2**31 - 1], [0, 1]])
def test_wild_offsets_are_an_error(backend, offsets):
    embedding, state = two_tables("native")
    ids = embedding.prepare([ol.Bags([1], [1]), ol.Bags([1], [1])])
    ids = tampered(ids, offsets=np.int32(offsets))
    errors = (ValueError, jax.errors.JaxRuntimeError)
    with pytest.raises(errors, match=r"offsets|outside the batch"):
        jax.block_until_ready(embedding.lookup(state, ids))
    with pytest.raises(errors, match=r"offsets|outside the batch"):
        jax.block_until_ready(embedding.update(state, ids, [np.ones((1, 3))] * 2))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_instruction_set_gives_the_same_bits(backend, use_library, name):
    rng, results = np.random.default_rng(0), []
    raw = ol.Bags(rng.integers(0, 30, 80), np.full(20, 4), rng.random(80))
    precision = ("float32", "bfloat16", "float16")[list(OPTIMIZERS).index(name) % 3]
    # 255 takes every block width once.
    table = ol.Table("t", 30, 255, OPTIMIZERS[name], dtype=precision)
    embedding = ol.Embedding(ol.Feature(table), kernels="native")
    state, ids = embedding.init(jax.random.key(0)), embedding.prepare(raw)
    for lanes in (4, 8, 16):  # the library steps down from any that this CPU lacks
        use_library(lanes=lanes)
        step = jax.jit(lambda state: embedding.update(state, ids, embedding.lookup(state, ids)))
        # The kernels are traced only once, and get their lanes when they are lowered.
        lowered = step.lower(state)
        assert lowered.as_text().count(f"lanes = {lanes} ") == 2
        compiled = lowered.compile()
        results.append(compiled(compiled(state)))
    for other in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[0])


@pytest.mark.parametrize("dim", [16, wide(32), wide(64), 128])
@pytest.mark.parametrize("rule", [ol.optim.SGD, ol.optim.Adagrad, ol.optim.RowwiseAdagrad])
def test_the_unrolled_kernels_give_the_bits_of_the_general_ones(backend, use_library, rule, dim):
    """A clip that never bites keeps an update from the loops that are unrolled for usual widths."""
    rng = np.random.default_rng(0)
    weights = rng.random((300, dim), np.float32)
    bags = ol.Bags(rng.integers(-1, 300, 3000), np.full(500, 6), rng.random(3000))
    results = []
    for lanes, clip in [(4, 1e30), (4, None), (8, None), (16, None)]:
        use_library(lanes=lanes)
        table = ol.Table("t", 300, dim, rule(0.1, weight_decay=0.01, clip_gradient=clip))
        embedding = ol.Embedding(ol.Feature(table, on_invalid="zero"), kernels="native")
        state, ids = (
            embedding.init(jax.random.key(0), weights={"t": weights}),
            embedding.prepare(bags),
        )
        vectors = embedding.lookup(state, ids)
        results.append((vectors, embedding.update(state, ids, vectors).storages))
    expected = pooling_matrix(bags, 300, "mean")[0] @ weights
    np.testing.assert_allclose(results[0][0], expected, rtol=1e-5)
    for other in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[0])


@pytest.mark.parametrize("rows", [1, 2**11, 2**11 + 1, 2**22 + 1])
def test_repeats_are_found_in_every_digit_of_an_id(backend, rows):
    """Ids that differ in one bit alone take turns. Few and many are sorted by other digits."""
    ids = np.unique([0, rows - 1, *(2**bit % rows for bit in range(23))])
    table = ol.Table("t", rows, 1, ol.optim.RowwiseAdagrad(1.0, initial_accumulator_value=1))
    embedding = ol.Embedding(ol.Feature(table), kernels="native")
    for repeats in 2, 300:
        state = embedding.init(jax.random.key(0), weights={"t": np.zeros((rows, 1), np.float32)})
        grads = np.tile(np.arange(len(ids)), repeats)[:, None] / 2
        state = embedding.update(state, embedding.prepare(np.tile(ids, repeats)), grads)
        expected = 1 + (repeats * np.arange(len(ids)) / 2) ** 2
        np.testing.assert_array_equal(embedding.slots(state, "t", ids)["accumulator"], expected)


def test_every_thread_count_gives_the_same_bits():
    hashes = {
        subprocess.check_output(
            [sys.executable, "-c", TRAIN_AND_HASH],
            # XLA sizes its pool by PJRT_NPROC.
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": threads},
        )
        for threads in ("1", "7")
    }
    assert len(hashes) == 1


def test_many_kernels_at_once_do_not_starve_the_pool(backend):
    """Each table has a rate of its own, and so a stack and a kernel call of its own."""
    features = [ol.Feature(ol.Table(f"t{n}", 2, 32, ol.optim.SGD(n))) for n in range(1, 25)]
    embedding = ol.Embedding(features, kernels="native")
    zeros = {f.table.name: np.zeros((2, f.table.dim)) for f in features}
    state = embedding.init(jax.random.key(0), weights=zeros)
    ids = embedding.prepare([np.arange(8192) % 2] * 24)

    @jax.jit
    def step(state):
        return embedding.update(state, ids, [v * 0 + 1 for v in embedding.lookup(state, ids)])

    state = step(state)
    rates = [int(name[1:]) for name in embedding.tables]
    for rate, storage in zip(rates, state.storages, strict=True):
        assert jnp.all(storage.weights == -4096 * rate)


def test_without_the_library_the_xla_kernels_run(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "PATH", tmp_path / "absent.so")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    assert interface.describe("cpu")[0] == "xla"
    assert "no C++ compiler" in interface.describe("cpu")[1]
    feature = ol.Feature(ol.Table("t", 1, 1))
    with pytest.raises(ValueError, match=r"no C\+\+ compiler"):
        ol.Embedding(feature, kernels="native")
    embedding = ol.Embedding(feature)
    args = embedding.init(jax.random.key(0), weights={"t": [[3]]}), embedding.prepare([0])
    assert "@oarlock_" not in jax.jit(embedding.lookup).lower(*args).as_text()
    assert embedding.lookup(*args) == 3


def test_a_library_built_for_a_newer_jaxlib_is_not_registered(monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version__", "0.9.2")
    loaded = library.load.__wrapped__()
    assert loaded.lanes == 0
    assert "newer than the installed 0.9.2" in loaded.detail
