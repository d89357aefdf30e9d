"""The parts that a retrieval model of one's own is made of."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock as ol


def test_the_sampled_softmax_is_a_softmax_over_the_target_and_the_other_negatives():
    rng = np.random.default_rng(0)
    table, queries = np.float32(rng.normal(size=(6, 4))), np.float32(rng.normal(size=(2, 2, 4)))
    log_q = np.log(rng.dirichlet(np.ones(6))).astype(np.float32)
    targets, negatives = np.array([[0, 1], [2, 5]]), np.array([[1, 3], [1, 2]])
    expected = []
    for query, target in zip(queries.reshape(4, 4), targets.ravel(), strict=True):
        logits = (table @ query - log_q)[[target, *negatives[negatives != target]]]
        expected.append(np.log(np.exp(logits).sum()) - logits[0])
    for ids in {}, {"target_ids": targets, "negative_ids": negatives}:
        losses = jax.jit(ol.sampled_softmax)(
            queries,
            table[targets],
            table[negatives],
            target_log_q=log_q[targets],
            negative_log_q=log_q[negatives],
            **ids,
        )
        np.testing.assert_allclose(losses.ravel(), expected, rtol=1e-5)


def test_metrics_average_over_users_with_several_relevant_items():
    metrics = ol.training.RetrievalMetrics()
    metrics.update([[5, 1], [1, 2], [3, -1]], ol.Bags([1, 7, 8, 2], [3, 0, 1]))
    second = 1 / np.log2(3)
    expected = {"recall": 1 / 6, "ndcg": second / (1 + second) / 2, "hit_rate": 0.5}
    assert metrics.result() == pytest.approx(expected)


def test_a_sequence_can_keep_its_newest_ids_on_the_host_and_under_jit():
    feature = ol.Feature(ol.Table("item", 9, 1), max_sequence_length=2, keep="last")
    embedding = ol.Embedding(feature)
    state = embedding.init(jax.random.key(0), weights={"item": np.arange(9.0)[:, None]})
    bags = ol.Bags(np.array([1, 2, 3, 4, 5, 6]), np.array([3, 0, 1, 2]))
    for prepare in embedding.prepare, jax.jit(embedding.prepare):
        vectors = embedding.lookup(state, prepare(bags))
        assert vectors[..., 0].tolist() == [[2, 3], [0, 0], [4, 0], [5, 6]]


@pytest.mark.parametrize("micro_batches", [pytest.param(1, marks=pytest.mark.wide), 2])
def test_every_token_counts_alike_in_the_step_and_in_the_logs(micro_batches):
    def loss(w, batch, key):
        errors = batch["y"] - w
        return ol.training.Loss(errors**2, batch["mask"], logged={"error": errors})

    records = []

    class Listener(ol.training.Hook):
        def after_loop(self, trainer, record):
            records.append(record)

    y = np.float32([[1, 2, 3], [10, 99, 99], [99, 99, 99]])
    trainer = ol.Trainer(
        loss, np.zeros(()), optax.sgd(0.5), micro_batches=micro_batches, steps_per_loop=1
    )
    trainer.train([{"y": y, "mask": y < 99}, {"y": y, "mask": y < 0}], epochs=1, hooks=[Listener()])
    assert float(trainer.params) == pytest.approx(4)
    assert [(x["loss"], x["error"]) for x in records] == [(114 / 4, 4), (None, None)]


@pytest.mark.parametrize("keys", [None, pytest.param(ol.Keys(), marks=pytest.mark.wide)])
def test_a_table_is_the_output_layer_in_evaluation_and_in_an_export(keys, tmp_path):
    table = ol.Table("item", 200, 4, ol.optim.SGD(0.1), keys=keys)
    embedding = ol.Embedding({"seen": ol.Feature(table, max_sequence_length=2, keep="last")})

    def best(params, batch):
        mask = batch["sequence_masks"]["seen"]
        return batch["top_k"]("item", batch["vectors"]["seen"].sum(1) / mask.sum(1)[:, None], 3)

    def evaluation(params, batch):
        return -best(params, batch)[0][:, 0]

    def loss(params, batch, key):
        return jnp.square(batch["vectors"]["seen"]).sum((1, 2))

    trainer = ol.Trainer(loss, {}, optax.sgd(1), embedding=embedding, evaluation=evaluation)
    batch = {"ids": {"seen": ol.Bags([9, 3, 4, 5, 6, 7], [3, 1, 2])}}
    trainer.train([batch], epochs=1)
    ids = np.arange(200) if keys is None else embedding.keys(trainer.tables, "item")
    weights = embedding.weights(trainer.tables, "item", ids)
    queries = [
        np.mean(embedding.weights(trainer.tables, "item", x), 0) for x in ([3, 4], [5], [6, 7])
    ]
    scores = np.array(queries) @ np.asarray(weights).T

    assert trainer.evaluate([batch])["loss"] == pytest.approx(-scores.max(1).mean())
    trainer.export(best, batch, tmp_path)
    _, found = ol.serving.load(tmp_path).predict(batch)
    assert found.tolist() == ids[np.argsort(-scores)[:, :3]].tolist()


def test_searching_in_training_is_refused():
    embedding = ol.Embedding(ol.Feature(ol.Table("item", 5, 2, ol.optim.SGD())))

    def loss(params, batch, key):
        return batch["top_k"]("item", batch["vectors"], 1)[0][:, 0]

    with pytest.raises(ValueError, match="not for training"):
        ol.Trainer(loss, {}, optax.sgd(1), embedding=embedding).train([{"ids": [1]}], epochs=1)
