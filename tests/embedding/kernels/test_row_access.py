"""The packed form that tables take on a TPU, run here against the plain one."""

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding._initializers import positional_key, table_seed
from oarlock.embedding.kernels import row_access
from tests.embedding.helpers import assert_same, portable, random_batches, train
from tests.oracle import OPTIMIZERS
from tests.training.models import ADAM, assert_equal, mesh_of


@pytest.fixture
def pack(monkeypatch):
    """Turns packing on or off for the devices that the tests have."""

    def set_packing(is_on):
        monkeypatch.setattr(row_access, "PACKING_PLATFORMS", ("cpu", "gpu") if is_on else ())

    return set_packing


def features_for(dim, name, **options):
    # With an odd number of rows, the second table starts in the middle of a pair.
    tables = [ol.Table(f"t{rows}", rows, dim, OPTIMIZERS[name], **options) for rows in (41, 99)]
    return {table.name: ol.Feature(table) for table in tables}


@pytest.mark.parametrize(
    ("dim", "name", "precision", "packed_shape"),
    [
        (57, "adagrad-l2", "float32", (70, 128)),
        pytest.param(64, "adam-non-lazy", "float32", (70, 128), marks=pytest.mark.wide),
        (64, "sgd", "bfloat16", (70, 128)),
        (129, "rowwise-l2", "float32", (140, 256)),
    ],
    ids=str,
)
def test_packed_rows_train_as_plain_ones_do(pack, dim, name, precision, packed_shape):
    features = features_for(dim, name, dtype=precision)
    batches = random_batches(features, 3)
    expected = train(features, batches, kernels="xla")
    pack(True)
    assert_same(train(features, batches), expected)
    state = jax.eval_shape(ol.Embedding(features).init, jax.random.key(0))
    assert state.storages[0].weights.data.shape == packed_shape


@pytest.mark.parametrize(("sharding", "dim"), [("rows", 60), ("columns", 119)])
def test_packed_shards_take_and_give_the_same_values(pack, tmp_path, sharding, dim):
    features = features_for(dim, "adagrad-l2", sharding=sharding)

    def trainer_on(devices):
        def loss(params, batch, key):
            return sum(((x - 1) ** 2).sum(1) for x in batch["vectors"].values())

        embedding = ol.Embedding(features, mesh_of(devices))
        trainer = ol.Trainer(loss, {}, ADAM, embedding=embedding, folder=tmp_path)
        trainer.train([{"ids": ids} for ids in random_batches(features, 2)], epochs=1)
        return embedding, portable(embedding, trainer.tables, features)

    pack(True)
    embedding, trained = trainer_on(2)
    assert_equal(trainer_on(2)[1], trained)
    given = {"t99": np.arange(98.0 * dim).reshape(98, dim)}
    state = embedding.init(jax.random.key(0), weights=given)
    assert isinstance(state.storages[0].weights, row_access.PackedRows)
    assert_equal(embedding.weights(state, "t99")[:98], given["t99"])
    pack(False)
    assert_equal(trainer_on(1)[1], trained)


@pytest.mark.parametrize(("dim", "devices"), [(1, 1), (60, 1), (60, 3)])
def test_initial_values_drawn_in_blocks_are_those_of_one_call(pack, monkeypatch, dim, devices):
    def initializer(key, shape, dtype):
        scale, values = jax.random.split(key)
        return jax.random.uniform(scale) * jax.random.normal(values, shape, dtype)

    pack(True)
    monkeypatch.setattr("oarlock.embedding._row_io.BLOCK_ELEMENTS", 3 * dim)
    table, key = ol.Table("t", 23, dim, initializer=initializer, sharding="rows"), jax.random.key(0)
    embedding = ol.Embedding(ol.Feature(table), mesh_of(devices))
    whole = positional_key(table_seed(key, "t"))
    assert_same(
        embedding.weights(embedding.init(key), "t"), initializer(whole, (23, dim), "float32")
    )
