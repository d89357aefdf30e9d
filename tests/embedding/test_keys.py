"""Tables with keys, against Python dictionaries and against plain tables."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding.kernels.xla import _keys as xla_keys
from tests.embedding.helpers import assert_same, wide
from tests.embedding.keyed_oracle import Dictionary, bucket_of
from tests.oracle import OPTIMIZERS
from tests.training.models import mesh_of

pytestmark = pytest.mark.skip_backends("cpu_multi")

ZEROS = jax.nn.initializers.zeros
SGD = ol.optim.SGD(1.0)
KEY = jax.random.key(0)
BATCH = 480


def keyed(name="t", rows=300, dim=1, optimizer=SGD, min_count=1, initializer=ZEROS, **options):
    keys = ol.Keys(min_count)
    return ol.Table(name, rows, dim, optimizer, initializer=initializer, keys=keys, **options)


def stepper(embedding):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids, grads):
        vectors = embedding.lookup(state, ids)
        return embedding.update(state, ids, grads), vectors

    return lambda state, ids, grads: step(state, embedding.prepare(ids), grads)


def drifting(rng, step, size=BATCH):
    """Skewed keys whose popular ones move on, spread over all 64 bits, and some one-time keys."""
    ranks = (rng.pareto(0.7, size) * 60).astype(np.uint64) + np.uint64(40 * step)
    return ranks * np.uint64(0x9E3779B97F4A7C15)


@pytest.mark.parametrize(
    ("kernels", "shape"),
    [
        ("native", None),
        ("xla", None),
        wide("native", (3,)),
        wide("xla", (4,)),
        wide("native", (2, 2)),
    ],
)
def test_admissions_and_evictions_agree_with_a_dictionary(kernels, shape, monkeypatch):
    monkeypatch.setattr(xla_keys, "_BLOCK_KEYS", 400)
    tables = {"a": keyed("a", 300), "b": keyed("b", 50, min_count=3)}
    mesh = None
    if shape:
        devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
        mesh = jax.sharding.Mesh(devices, ("data", "model")[-len(shape) :])
    features = {name: ol.Feature(table) for name, table in tables.items()}
    embedding = ol.Embedding(features, mesh, axis=mesh and "model", kernels=kernels)
    expected = {name: Dictionary(t.rows, t.keys.min_count) for name, t in tables.items()}
    rng, state, step = np.random.default_rng(0), embedding.init(KEY), stepper(embedding)
    for number in range(40):
        keys = {name: drifting(rng, number) for name in tables}
        grads = {name: np.float32(rng.integers(-3, 4, (BATCH, 1))) for name in tables}
        state, vectors = step(state, keys, grads)
        for name, oracle in expected.items():
            assert np.ravel(vectors[name]).tolist() == oracle.lookup(keys[name].tolist())
            oracle.update(keys[name].tolist(), grads[name].ravel().tolist())
            assert embedding.key_counts(state, name) == oracle.key_counts()
    for name, oracle in expected.items():
        assert oracle.halvings and oracle.counts["evictions"] > oracle.capacity
        resident = sorted(oracle.rows())
        assert embedding.keys(state, name).tolist() == resident
        assert embedding.weights(state, name).ravel().tolist() == oracle.lookup(resident)


@pytest.mark.parametrize("lanes", [4, wide(8), 16])
def test_threads_and_instruction_sets_change_nothing(use_library, lanes):
    """The batch is large enough for the C++ to share one table out."""
    use_library(lanes=lanes)
    embedding, oracle = ol.Embedding(ol.Feature(keyed(rows=3000))), Dictionary(3000, 1)
    rng, state, step = np.random.default_rng(1), embedding.init(KEY), stepper(embedding)
    for _ in range(3):
        keys = rng.integers(0, 6000, 9000)
        state, _ = step(state, keys, np.ones((9000, 1), np.float32))
        oracle.update(keys.tolist(), [1.0] * 9000)
    assert embedding.key_counts(state, "t") == oracle.key_counts()
    assert embedding.weights(state, "t").ravel().tolist() == oracle.lookup(sorted(oracle.rows()))


def mixed_features(table):
    return {
        "bags": ol.Feature(table, "sqrtn"),
        "one": ol.Feature(table),
        "sequence": ol.Feature(table, max_sequence_length=2),
    }


def mixed_ids(rng):
    lengths = rng.integers(0, 4, 12)
    values = rng.integers(0, 20, (2, lengths.sum()))
    return {
        "bags": ol.Bags(values[0], lengths, rng.uniform(0.5, 2, lengths.sum())),
        "one": rng.integers(0, 20, (12, 2)),
        "sequence": ol.Bags(values[1], lengths),
    }


def as_text(ids):
    text = lambda values: np.char.add("id ", values.astype(str))  # noqa: E731
    if isinstance(ids, ol.Bags):
        return ol.Bags(text(ids.values).tolist(), ids.lengths, ids.weights)
    return text(ids)


def check_trains_as_a_plain_table(optimizer, dtype="float32", **options):
    """With micro-batches, a skipped feature, and every form of ids."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(20, 3))
    plain = ol.Embedding(
        mixed_features(ol.Table("t", 20, 3, optimizer, dtype=dtype)), kernels="xla"
    )
    table = keyed(rows=400, dim=3, optimizer=optimizer, dtype=dtype)
    embedding = ol.Embedding(mixed_features(table), **options)
    words = as_text(np.arange(20))
    states = {
        plain: plain.init(KEY, weights={"t": weights}),
        embedding: embedding.init(KEY, keys={"t": words}, weights={"t": weights}),
    }

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(embedding, state, batches):
        vectors = [embedding.lookup(state, ids) for ids in batches]
        grads = jax.tree.map(jnp.cos, vectors)
        grads[1]["one"] = None
        norm = embedding.gradient_norm(batches, grads)
        return embedding.update(state, batches, grads), (vectors, norm)

    for _ in range(3):
        batches = [mixed_ids(rng), mixed_ids(rng)]
        texts = [{name: as_text(ids) for name, ids in batch.items()} for batch in batches]
        results = []
        for side, given in ((plain, batches), (embedding, texts)):
            states[side], result = step(side, states[side], list(map(side.prepare, given)))
            results.append(result)
        assert_same(*results)
    for read in ol.Embedding.weights, ol.Embedding.slots:
        assert_same(read(embedding, states[embedding], "t", words), read(plain, states[plain], "t"))


@pytest.mark.parametrize("kernels", ["native", wide("xla"), wide("cuda")], indirect=True)
def test_known_keys_train_as_the_rows_of_a_plain_table_do(kernels):
    check_trains_as_a_plain_table(ol.optim.Adagrad(0.1, l2=0.1), kernels=kernels)


@pytest.mark.parametrize("name", [wide(name) for name in OPTIMIZERS])
def test_with_every_optimizer(name):
    check_trains_as_a_plain_table(OPTIMIZERS[name])


def test_on_a_mesh():
    check_trains_as_a_plain_table(ol.optim.Adam(0.1, lazy=False), mesh=mesh_of(2))


@pytest.mark.parametrize(
    ("optimizer", "dtype", "kernels"),
    [
        (ol.optim.Adagrad(0.5, l2=0.1), "float32", "native"),
        wide(ol.optim.Adam(0.1, lazy=False), "float32", "xla"),
        wide(ol.optim.RowwiseAdagrad(0.5, l2=0.1), "float32", "xla"),
        wide(ol.optim.SGD(0.0), "bfloat16", "native"),
    ],
)
def test_an_evicted_key_leaves_nothing_in_its_row(optimizer, dtype, kernels):
    """The key that takes the row over ends as it does in a row that nobody has had."""
    results = []
    for rows in (1, 100):
        table = keyed("t", rows, 4, optimizer, initializer=None, dtype=dtype)
        embedding = ol.Embedding(ol.Feature(table), kernels=kernels)
        state, step = embedding.init(KEY), stepper(embedding)
        for keys in ([1, 1], [1, 1], [2, 3], [2, 2], [2, 2]):
            # In the large table too, key 2 must get its row only at its fourth sighting.
            if rows > 1 and state.step in (2, 3):
                keys = [4, 5]
            state, _ = step(state, keys, np.ones((2, 4), np.float32))
        results.append((embedding.weights(state, "t", [2]), embedding.slots(state, "t", [2])))
        assert embedding.keys(state, "t").tolist() == ([2] if rows == 1 else [1, 2, 4, 5])
    assert_same(*results)


@pytest.fixture(scope="module")
def small():
    embedding = ol.Embedding(ol.Feature(keyed(rows=256)))
    step = stepper(embedding)
    return embedding, lambda state, keys: step(state, keys, np.ones((200, 1), np.float32))[0]


def test_a_flood_of_one_time_keys_evicts_no_key_that_came_twice(small):
    embedding, step = small
    frequent = np.arange(100)
    state = step(embedding.init(KEY), np.tile(frequent, 2))
    for number in range(1, 200):
        state = step(state, np.arange(200) + 1000 * number)
    keys = embedding.keys(state, "t")
    assert len(keys) == 256 and np.isin(frequent, keys).all()
    assert embedding.weights(state, "t", frequent).ravel().tolist() == [-2] * 100
    assert keys[100:].min() >= 198_000


def test_dead_keys_give_way_however_frequent_they_were(small):
    embedding, step = small
    state = embedding.init(KEY)
    for number in range(600):
        state = step(state, np.arange(200) + 200 * (number % 2))
    for _ in range(40):
        state = step(state, np.arange(200) + 1000)
    assert np.isin(np.arange(200) + 1000, embedding.keys(state, "t")).all()


@pytest.mark.wide
def test_a_bucket_with_more_keys_than_a_round_carries_does_not_hang():
    keys = np.array([key for key in range(2000) if bucket_of(key, 4) == 0][:400])
    embedding = ol.Embedding(ol.Feature(keyed(rows=512)), mesh_of(2))
    state, step = embedding.init(KEY), stepper(embedding)
    for _ in range(2):
        state, vectors = step(state, keys, np.ones((400, 1), np.float32))
    assert sorted(np.ravel(vectors).tolist()) == [-400] * 272 + [-1] * 128


def unit_rows(key, shape, dtype):
    rows = jax.random.normal(key, shape, dtype)
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("initializer", "dim", "deviation"),
    [(None, 16, 0.88 / 4), wide(None, 1, 0.88), wide(unit_rows, 16, 0.25)],
)
def test_a_key_starts_from_the_initializer_whatever_its_row(initializer, dim, deviation):
    keys = np.arange(2000) << 32
    tables = [keyed("t", rows, dim, ol.optim.SGD(0.0), 1, initializer) for rows in (4000, 9000)]
    first, second = (ol.Embedding(ol.Feature(table)) for table in tables)
    state, _ = stepper(first)(first.init(KEY), keys, np.ones((2000, dim), np.float32))
    weights = first.weights(state, "t", keys)
    assert_same(second.weights(second.init(KEY, keys={"t": keys}), "t", keys), weights)
    assert weights.std(0) == pytest.approx([deviation] * dim, 0.08)
    assert len(np.unique(weights, axis=0)) > 1990


def test_keys_come_back_in_their_type_and_move_to_other_devices():
    words = ["ann", "bob", "", "é"]
    for given, expected in [
        (np.int8([5, -3]), np.int64([-3, 5])),
        ([np.uint64(2**64 - 1), 0], np.uint64([0, 2**64 - 1])),
        (words, np.sort(ol.Keys.fingerprints([word.encode() for word in words]))),
    ]:
        one, many = (ol.Embedding(ol.Feature(keyed()), mesh) for mesh in (None, mesh_of(2)))
        weights = np.arange(len(given) + 1.0)[:, None] + 1
        state = one.init(KEY, keys={"t": given}, weights={"t": weights})
        keys = one.keys(state, "t")
        np.testing.assert_array_equal(keys, expected, strict=True)
        unknown = ["nobody"] if given is words else [77]
        assert one.weights(state, "t", unknown) == weights[-1]
        moved = many.init(KEY, keys={"t": list(keys)}, weights={"t": one.weights(state, "t")})
        assert many.weights(moved, "t", given).tolist() == weights[:-1].tolist()


def test_integers_and_text_never_mix(small):
    embedding, other = (ol.Embedding(ol.Feature(keyed(rows=256))) for _ in range(2))
    with pytest.raises(TypeError, match="all text or all integers, but 7 is among text"):
        embedding.prepare(["a", 7])
    state = embedding.init(KEY, keys={"t": ["a"]})
    with pytest.raises(TypeError, match="keys of table 't' are text, not integers"):
        embedding.prepare([7])
    with pytest.raises(TypeError, match="keys of table 't' are text, not integers"):
        embedding.weights(state, "t", [7])
    # An Embedding that has never seen this state cannot know, but the state does.
    state = small[1](state, np.arange(200))
    with pytest.raises(TypeError, match="has been trained on both"):
        other.keys(state, "t")


def test_bad_input_is_refused_with_its_cause():
    embedding = ol.Embedding({"x": ol.Feature(keyed()), "y": ol.Feature(ol.Table("plain", 9, 1))})
    state = embedding.init(KEY)
    init = functools.partial(embedding.init, KEY)
    for call, error, message in [
        (lambda: keyed(rows=0), ValueError, "rows must be"),
        (lambda: ol.Keys(0), ValueError, "min_count must be"),
        (lambda: ol.Table("t", 1, 1, keys=True), TypeError, "must be an oarlock.Keys"),
        (lambda: keyed(sharding="columns"), ValueError, 'split by "rows"'),
        (lambda: ol.Keys.fingerprints([1]), TypeError, "must be strings"),
        (lambda: embedding.prepare({"x": [1.0]}), TypeError, "must be integers, got float64"),
        (lambda: embedding.prepare({"x": ol.Bags([0.5], [1])}), TypeError, "got float64"),
        (lambda: embedding.prepare({"x": ["a", None]}), TypeError, "None is among text.*missing"),
        (lambda: embedding.prepare({"x": [2**64]}), ValueError, "more than 64 bits"),
        (lambda: embedding.prepare({"x": [["a"], []]}), ValueError, "pass them as Bags"),
        (lambda: embedding.prepare({"y": ["a"]}), TypeError, "give the Table keys"),
        (lambda: embedding.prepare({"y": np.array(["a"], object)}), TypeError, "give the Table"),
        (lambda: jax.jit(embedding.prepare)({"x": np.arange(2)}), TypeError, "on the host"),
        (lambda: embedding.keys(state, "plain"), ValueError, "has no keys"),
        (lambda: init(keys={"plain": [1]}), ValueError, "takes row numbers"),
        (lambda: init(keys={"t": [4, 5, 4]}), ValueError, "positions 0 and 2"),
        (lambda: init(weights={"t": [[1.0]]}), ValueError, "say whose weights"),
        (lambda: init(keys={"t": [1, 2]}, weights={"t": [[1.0]]}), ValueError, "for 2 keys"),
        (lambda: init(keys={"t": np.arange(300)}), ValueError, "no room for .* rows=546"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.as_users_compile
@pytest.mark.parametrize("kernels", ["native", wide("xla")])
def test_a_step_copies_neither_the_rows_nor_the_map(kernels):
    rows = 4_000_000
    table = keyed("t", rows, 8, ol.optim.Adagrad(0.1, l2=0.1), initializer=None)
    embedding = ol.Embedding(ol.Feature(table), kernels=kernels)

    def step(state, ids, other):
        vectors = embedding.lookup(state, other)
        return embedding.update(state, ids, jnp.ones((64, 8))), vectors

    state, ids = jax.eval_shape(embedding.init, KEY), embedding.prepare(np.arange(64))
    compiled = jax.jit(step, donate_argnums=0).lower(state, ids, ids).compile()
    # The smallest array that has something for each row has one byte.
    assert compiled.memory_analysis().temp_size_in_bytes < rows / 4
