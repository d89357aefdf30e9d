"""What only the emulator can show of the CUDA kernels, and that it finds what it is meant to."""

import jax
import numpy as np
import pytest

import oarlock as ol
from tests.embedding.helpers import random_batches, train, wide
from tests.embedding.kernels.cuda import emulator
from tests.embedding.test_properties import train_beside_oracle
from tests.oracle import OPTIMIZERS

pytestmark = pytest.mark.backends("cpu")


def test_a_missing_barrier_fails_the_oracle_in_one_thread_order(backend, monkeypatch):
    """Without its barrier, a row's first lane writes the l2 stamp that the others have to read."""

    def run(**settings):
        emulator.install(monkeypatch, **settings)
        optimizer, specs = OPTIMIZERS["sgd-l2"], [(0, "single", "sum", 9)]
        train_beside_oracle("cuda", optimizer, 8, np.dtype("float32"), (9,), specs, 0)

    run()
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run(skips_syncwarp=True)
    run(skips_syncwarp=True, is_reversed=True)


def test_launches_depend_on_neither_the_tables_nor_the_skew(backend, monkeypatch):
    emulated = emulator.install(monkeypatch)
    for count in 1, 5:
        tables = [ol.Table(f"t{i}", 50, 4, ol.optim.SGD(1.0)) for i in range(count)]
        embedding = ol.Embedding([ol.Feature(table) for table in tables], kernels="cuda")
        state = embedding.init(jax.random.key(0))
        for distinct in 1, 50:
            ids = embedding.prepare([np.arange(1000 // count) % distinct] * count)
            before = emulated.launches
            jax.block_until_ready(embedding.update(state, ids, embedding.lookup(state, ids)))
            # The lookup, the keys, the terms, and rounds of 1,000, 64 and 4 terms.
            assert emulated.launches - before == 6


@pytest.mark.parametrize(
    ("name", "precision"),
    [("adagrad-l2", "bfloat16"), wide("ftrl-scaled", "float16"), wide("adam", "float32")],
)
def test_short_sums_have_the_bits_of_the_cpu_kernels(backend, monkeypatch, name, precision):
    """The formulas and the rounding noise are shared. Only sums that cross a slice may differ."""
    emulator.install(monkeypatch)
    quantization = ol.Quantization(num_buckets=200, lower=-1, upper=1)
    table = ol.Table("t", 5000, 24, OPTIMIZERS[name], dtype=precision, quantization=quantization)
    feature = ol.Feature(table, "sqrtn")
    batches = random_batches(feature, steps=2) * 2
    actual, expected = (train(feature, batches, kernels=choice) for choice in ("cuda", "native"))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
