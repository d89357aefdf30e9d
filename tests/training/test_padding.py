"""A short batch gives the result of that batch alone, whatever the function does with its rows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock as ol
from oarlock.training._row_independence import rows_are_independent
from tests.training.models import SGD, assert_close, line, line_batches, line_loss, mesh_of


def normalized_loss(params, batch, key):
    """With batch statistics, of which it keeps the last."""
    x = batch["x"]
    predictions = (x - x.mean(0, keepdims=True)) @ params["w"]
    return (predictions - batch["y"]) ** 2, predictions, params | {"mean": x.mean(0)}


def normalized_descent(batches, micro_batches):
    w = np.ones(2)
    for batch in batches:
        gradient = 0
        for part in range(min(micro_batches, len(batch["y"]))):
            x, y = batch["x"][part::micro_batches], batch["y"][part::micro_batches]
            centered = x - x.mean(0)
            gradient += 2 * (centered @ w - y) @ centered / len(batch["y"])
        w = w - 0.1 * gradient
    return {"w": w, "mean": x.mean(0)}


def normalized(**options):
    params = {"w": np.ones(2, np.float32), "mean": np.zeros(2, np.float32)}
    return ol.Trainer(normalized_loss, params, SGD, untrained="mean", **options)


@pytest.mark.parametrize(("devices", "micro_batches"), [(1, 1), (4, 1), (2, 3)])
def test_batch_statistics_are_those_of_the_real_rows(devices, micro_batches):
    batches = line_batches([12, 7, 12, 2])
    trainer = normalized(mesh=mesh_of(devices), micro_batches=micro_batches)
    trainer.train(batches, epochs=1)
    assert_close(trainer.params, normalized_descent(batches, micro_batches))


def test_evaluation_prediction_and_an_export_see_only_the_real_rows(tmp_path):
    def centered(params, batch):
        return normalized_loss(params, batch, None)[1]

    batches, trainer = line_batches([8, 3]), normalized(mesh=mesh_of(2))
    expected = [(batch["x"] - batch["x"].mean(0)).sum(1) for batch in batches]
    errors = np.concatenate(expected) - np.concatenate([batch["y"] for batch in batches])
    assert trainer.evaluate(batches)["loss"] == pytest.approx(np.mean(errors**2), 1e-5)
    assert_close(list(trainer.predict(centered, batches)), expected)
    trainer.export(centered, batches[0], tmp_path)
    assert_close(ol.serving.load(tmp_path).predict(batches[1]), expected[1])


def test_in_batch_negatives_train_the_tables_as_without_padding():
    def loss(params, batch, key):
        scores = batch["vectors"]["user"] @ batch["vectors"]["item"].T
        return -jnp.diag(jax.nn.log_softmax(scores))

    def mean_loss(table, ids):
        return loss(None, {"vectors": jax.tree.map(table.__getitem__, ids)}, None).mean()

    table = ol.Table("t", 9, 3, ol.optim.SGD(0.5), sharding="rows")
    embedding = ol.Embedding({"user": ol.Feature(table), "item": ol.Feature(table)}, mesh_of(2))
    trainer = ol.Trainer(loss, {}, SGD, embedding=embedding)
    expected = jnp.asarray(embedding.weights(trainer.tables, "t"))
    rng = np.random.default_rng(0)
    all_ids = [{name: rng.integers(0, 9, size) for name in ("user", "item")} for size in (8, 3)]
    trainer.train([{"ids": ids} for ids in all_ids], epochs=1)
    for ids in all_ids:
        expected -= 0.5 * jax.jit(jax.grad(mean_loss))(expected, ids)
    assert_close(embedding.weights(trainer.tables, "t"), expected)


def test_independent_rows_share_one_program():
    sizes = []

    def loss(params, batch, key):
        sizes.append(batch["x"].shape[0])
        return line_loss(params, batch, key)

    line(loss=loss).train(line_batches([16, *range(1, 16)]), epochs=1)
    assert [size for size in sizes if isinstance(size, int)] == [16]


def test_a_function_that_needs_one_size_is_told_how_to_get_it():
    def loss(params, batch, key):
        return line_loss(params, batch | {"y": batch["y"].reshape(2, 2).ravel()}, key)

    with pytest.raises(TypeError, match=r"short batch of 3 rows.*pad_batches=True"):
        line(loss=loss).evaluate(line_batches([4, 3]))
    assert line(loss=loss, pad_batches=True).evaluate(line_batches([4, 3]))["rows"] == 7


def test_compiling_for_many_sizes_is_mentioned(monkeypatch):
    monkeypatch.setattr("oarlock.training._padding._USUAL_SIZES", 1)
    with pytest.warns(UserWarning, match="each is compiled anew"):
        line(pad_batches=False).evaluate(line_batches([4, 3, 2]))


KEY = jax.random.key(0)
W = np.ones((6, 6), np.float32)
#: Functions of an array of [rows, 6].
INDEPENDENT = {
    "mlp": lambda x: jax.vmap(eqx.nn.MLP(6, 2, 4, 1, key=KEY))(x),
    "layer norm": jax.nn.standardize,
    "cross-entropy": lambda x: optax.softmax_cross_entropy_with_integer_labels(x, x.argmax(1)),
    "logistic loss": lambda x: optax.sigmoid_binary_cross_entropy(x[:, 0], x[:, 1] > 0),
    "dropout": lambda x: x * jax.random.bernoulli(KEY, 0.5, x.shape),
    "attention": lambda x: jax.nn.dot_product_attention(*[x.reshape(-1, 3, 1, 2)] * 3),
    "lookup": lambda x: jnp.asarray(W)[x.argmax(1)],
    "flattened": lambda x: (x.reshape(-1, 3) @ W[:3]).reshape(-1, 12),
    "columns": lambda x: jnp.concatenate(
        [x[:, ::-1], jnp.pad(x, ((0, 0), (1, 0))), x.cumsum(1)], 1
    ),
    "convolution": lambda x: jax.lax.conv(x[:, None], W[None, None, 0, :2], (1,), "SAME"),
    "recurrence": lambda x: jax.lax.scan(lambda h, t: (jnp.tanh(h + t), None), x[:, 0], x.T)[0],
    "top columns": lambda x: jax.lax.top_k(x, 2)[0],
    "pairwise dots": lambda x: ol.pairwise_dots(x.reshape(-1, 3, 2)),
}
MIXING = {
    "batch norm": lambda x: jax.nn.standardize(x, axis=0),
    "in-batch scores": lambda x: (x @ x.T).sum(1),
    "a shuffle": lambda x: jax.random.permutation(KEY, x),
    "the next row": lambda x: jnp.roll(x, 1, 0),
    "the first row": lambda x: x - x[:1],
    "reversed": lambda x: x[::-1],
    "running sum": lambda x: x.cumsum(0),
    "sorted": lambda x: jnp.sort(x, 0),
    "rows by index": lambda x: x[x.argmax(1) % 2],
    "the batch's size": lambda x: x / x.shape[0],
    "its length in Python": lambda x: x / len(x),
    "scrambled": lambda x: x.reshape(6, -1).T,
    "a scan over rows": lambda x: jax.lax.scan(lambda h, row: (h + row, h), jnp.zeros(6), x)[1],
    "pooled over rows": lambda x: jax.lax.reduce_window(
        x, 0.0, jax.lax.add, (3, 1), (1, 1), "SAME"
    ),
    "top rows": lambda x: x - jax.lax.top_k(x.T, 1)[0].T,
    "inside a jit": jax.jit(lambda x: x - x.max(0, keepdims=True)),
}


@pytest.mark.parametrize("name", [*INDEPENDENT, *MIXING])
def test_the_proof_of_independence_agrees_with_padding_a_batch(name):
    function = (INDEPENDENT | MIXING)[name]
    padded = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
    padded[5:] *= 5
    with jax.numpy_rank_promotion("allow"):
        is_proven = rows_are_independent(lambda _, x: function(x), None, padded)
        alone, among_others = jax.jit(lambda x: (function(x[:5]), function(x)[:5]))(padded)
    assert is_proven == (name in INDEPENDENT)
    # These mix rows, but not with those at the end.
    if name not in ("the first row", "running sum", "rows by index", "a scan over rows"):
        assert is_proven == np.allclose(alone, among_others, atol=1e-5)
