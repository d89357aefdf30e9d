"""SASRec in Flax NNX: attention over a user's history, with the item table as its output layer."""

import sys

import numpy as np
import optax
from flax import nnx

import oarlock as ol

ITEMS, DIM, LENGTH, BATCH = 500, 32, 8, 128


def histories(seed, batches):
    """Made up: each item is followed by the one whose id is 7 higher."""
    rng = np.random.default_rng(seed)
    for lengths in rng.integers(1, 12, (batches, BATCH)):
        items = np.concatenate([rng.integers(ITEMS) + 7 * np.arange(n) for n in lengths]) % ITEMS
        following = (items + 7) % ITEMS
        ids = {"history": ol.Bags(items, lengths), "next": ol.Bags(following, lengths)}
        ids["negative"] = rng.integers(0, ITEMS, BATCH)
        yield {"ids": ids, "target": following[lengths.cumsum() - 1]}


class SASRec(nnx.Module):
    def __init__(self, rngs):
        self.positions = nnx.Param(np.zeros((1, LENGTH, DIM), np.float32))
        self.attention = nnx.MultiHeadAttention(2, DIM, decode=False, rngs=rngs)
        self.norm, self.linear = nnx.LayerNorm(DIM, rngs=rngs), nnx.Linear(DIM, DIM, rngs=rngs)

    def __call__(self, x):
        x += self.positions[...]
        x = self.norm(x + self.attention(x, mask=nnx.make_causal_mask(x[..., 0])))
        return x + self.linear(nnx.relu(x))


def loss(model, batch, key):
    vectors = batch["vectors"]
    losses = ol.sampled_softmax(model(vectors["history"]), vectors["next"], vectors["negative"])
    return ol.training.Loss(losses, weights=batch["sequence_masks"]["history"])


def top_ten(model, batch):
    is_newest = np.arange(1, LENGTH + 1) == batch["sequence_lengths"]["history"][:, None]
    queries = (model(batch["vectors"]["history"]) * is_newest[..., None]).sum(1)
    return batch["top_k"]("item", queries, 10)[1]


def evaluation(model, batch):
    return loss(model, batch, None), (top_ten(model, batch), batch["target"])


items = ol.Table("item", ITEMS, DIM, ol.optim.Adam(0.02))
newest = ol.Feature(items, max_sequence_length=LENGTH, keep="last")
embedding = ol.Embedding({"history": newest, "next": newest, "negative": ol.Feature(items)})
parts = {"embedding": embedding, "evaluation": evaluation, "metrics": ol.training.RetrievalMetrics}
trainer = ol.Trainer(loss, SASRec(nnx.Rngs(0)), optax.adam(0.003), **parts)
trainer.train(lambda epoch: histories([0, epoch], batches=50), epochs=5)
request = {"ids": {"history": ol.Bags([0, 7, 14], [3])}}
trainer.export(top_ten, request, f"{sys.argv[1]}/model")
print("after 0, 7 and 14 comes", ol.serving.load(f"{sys.argv[1]}/model").predict(request)[0, 0])
print(f"NDCG@10 {trainer.evaluate(histories(1, batches=4))['ndcg']:.3f}")
