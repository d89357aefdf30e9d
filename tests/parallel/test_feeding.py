import itertools
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.parallel import Infeed, repeat, while_loop
from tests.processes import wait_until

pytestmark = pytest.mark.backends("cpu_multi")


def test_each_element_has_its_own_sharding(two_cores_each):
    batch = {"image": np.ones((8, 6, 3)), "label": np.ones(8), "scale": np.ones(5)}
    specs = {"image": jax.P("replica", "core"), "label": jax.P("replica"), "scale": jax.P()}
    (placed,) = Infeed([batch], two_cores_each, specs)
    shapes = jax.tree.map(lambda x: x.addressable_shards[0].data.shape, placed)
    assert shapes == {"image": (2, 3, 3), "label": (2,), "scale": (5,)}
    with pytest.raises(ValueError, match=r"\['image'\]: axis 1 of 5 .* 2 devices. Use 4 or 6"):
        next(Infeed([batch | {"image": np.ones((8, 5, 3))}], two_cores_each, specs))


def test_reads_a_bounded_way_ahead_and_ends_its_thread():
    read = []
    with Infeed((read.append(i) or i for i in itertools.count()), prefetch=3) as infeed:
        assert [next(infeed), next(infeed)] == [0, 1]
        wait_until(lambda: len(read) == 5)
    assert len(read) == 5
    assert "oarlock-infeed" not in [thread.name for thread in threading.enumerate()]


def test_an_error_surfaces_once_in_its_place_with_its_traceback():
    def read_broken_file():
        yield 1
        raise FileNotFoundError("clicks.csv")

    infeed = Infeed(read_broken_file())
    assert next(infeed) == 1
    with pytest.raises(FileNotFoundError) as caught:
        next(infeed)
    assert "read_broken_file" in "".join(traceback.format_tb(caught.tb))
    assert list(infeed) == []


def test_loops_take_batches_in_order_and_lose_none(mesh):
    def body(total, batch):
        return (3 * total + batch.sum()) % 1_000_003

    batches = [np.full(4 if i < 50 else 8, i, np.int32) for i in range(100)]
    totals = list(itertools.accumulate(batches, body, initial=0))
    with Infeed(batches, mesh) as infeed:
        state = repeat(0, body, jnp.int32(0), infeed)
        state = repeat(40, body, state, infeed)
        assert state == totals[40]
        state = while_loop(lambda total: total != totals[61], body, state, infeed)
        assert state == totals[61]
        assert repeat(1000, body, state, infeed) == totals[100]
    assert repeat(5, lambda x: 2 * x, jnp.int32(1)) == 32
    assert while_loop(lambda x: x < 100, lambda x: 3 * x, jnp.int32(1)) == 243


def test_a_loop_trains_sharded_tables(mesh):
    table = ol.Table("t", 9, 2, ol.optim.SGD(1.0), sharding="rows")
    embedding = ol.Embedding(ol.Feature(table), mesh)
    state = embedding.init(jax.random.key(0), weights={"t": np.zeros((9, 2))})
    ids = np.random.default_rng(0).integers(0, 9, (5, 8))

    def body(state, ids):
        return embedding.update(state, ids, -jnp.ones_like(embedding.lookup(state, ids)))

    with Infeed(map(embedding.prepare, ids), mesh) as infeed:
        state = repeat(5, body, state, infeed)
    np.testing.assert_array_equal(embedding.weights(state, "t")[:, 0], np.bincount(ids.ravel()))
