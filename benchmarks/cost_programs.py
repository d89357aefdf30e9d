"""Programs for judging the cost model.

`DEVELOPMENT` is what the model's rules were worked out on. `HELD_OUT` is the accuracy benchmark:
never tune on it. Each entry builds a `Program` when called.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pyarrow as pa
from jax import lax
from ours import embedding_for, inputs_for
from workloads import GRADIENT_SCALE, Workload

import oarlock as ol
from oarlock.data.sources import open_sources
from oarlock.fitting._preparation import prepare_job, read_hints
from oarlock.fitting.config import Config

ADAM, SGD, MOMENTUM = optax.adam(1e-3), optax.sgd(1e-3), optax.sgd(1e-3, 0.9)


@dataclass(frozen=True)
class Program:
    #: `step(state, batch)` gives the next state, for which `state` is donated, and a result.
    step: Callable[[Any, Any], tuple[Any, Any]]
    init: Callable[[], Any]
    #: The next batch, on the device.
    batch: Callable[[], Any]
    has_tables: bool = False


def _normal(*shape):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return values / np.float32(np.prod(shape[:-1]) ** 0.5)


def _trained(forward, params, batch, optimizer) -> Program:
    """Without an optimizer, only the forward pass."""

    def step(state, x):
        if optimizer is None:
            return state, forward(state[0], x)
        loss, grads = jax.value_and_grad(lambda p: _loss(forward(p, x)))(state[0])
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    def init():
        weights = jax.tree.map(jnp.array, params)
        return weights, None if optimizer is None else optimizer.init(weights)

    return Program(step, init, functools.cache(lambda: jnp.asarray(batch)))


def _loss(logits):
    logits = logits.reshape(-1, logits.shape[-1])
    labels = jnp.arange(len(logits)) % logits.shape[-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mlp(batch, sizes, optimizer, activation=jax.nn.relu, normalize=False) -> Program:
    def forward(layers, x):
        for i, (w, b) in enumerate(layers):
            x = x if i == 0 else activation(jax.nn.standardize(x) if normalize else x)
            x = x @ w + b[None]
        return x

    layers = [(_normal(a, b), np.zeros(b, np.float32)) for a, b in itertools.pairwise(sizes)]
    return _trained(forward, layers, _normal(batch, sizes[0]), optimizer)


def scanned(batch, width, depth, optimizer, remat=False) -> Program:
    """Residual blocks under `lax.scan`."""

    def block(x, w):
        return x + jnp.tanh(x @ w[0]) @ w[1], None

    def forward(weights, x):
        return lax.scan(jax.checkpoint(block) if remat else block, x, weights)[0]

    weights = _normal(depth, width, 2 * width), _normal(depth, 2 * width, width)
    return _trained(forward, weights, _normal(batch, width), optimizer)


def recurrent(batch, width, length, optimizer) -> Program:
    def forward(weights, xs):
        def cell(h, x):
            gate, new = jnp.split(x @ weights[0] + h @ weights[1], 2, 1)
            return h + jax.nn.sigmoid(gate) * (jnp.tanh(new) - h), None

        return lax.scan(cell, jnp.zeros((batch, width)), xs)[0]

    weights = _normal(width, 2 * width), _normal(width, 2 * width)
    return _trained(forward, weights, _normal(length, batch, width), optimizer)


def convolutional(batch, side, channels, optimizer, window=3, shrink="stride", residual=False):
    """Each stage halves the image, by a stride or by "max" or "mean" pooling."""

    def convolve(x, w, stride=1):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=layout)

    def forward(params, x):
        for first, second in params[0]:
            x = jax.nn.relu(convolve(x, first, 2 if shrink == "stride" else 1))
            if residual:
                x = x + convolve(jax.nn.standardize(x, (0, 1, 2)), second)
            if shrink != "stride":
                start, combine = (-np.inf, lax.max) if shrink == "max" else (0.0, lax.add)
                x = lax.reduce_window(x, start, combine, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x.mean((1, 2)) @ params[1]

    stages = [
        (_normal(window, window, a, b), _normal(window, window, b, b) if residual else None)
        for a, b in itertools.pairwise(channels)
    ]
    images = _normal(batch, side, side, channels[0])
    return _trained(forward, (stages, _normal(channels[-1], 10)), images, optimizer)


def _of_model(model: models.Model) -> Program:
    batches = model.batches()
    has_tables = model.embedding is not None
    return Program(model.step, model.init, lambda: model.prepare(next(batches)), has_tables)


def transformer(**sizes) -> Program:
    return _of_model(models.transformer(**sizes))


def dlrm(*workload) -> Program:
    return _of_model(models.dlrm(Workload(*workload)))


def tables(*sizes, **options) -> Program:
    workload = Workload(*sizes)
    embedding, batches = embedding_for(workload, **options), workload.batches()

    def step(state, ids):
        grads = jax.tree.map(lambda v: GRADIENT_SCALE * v, embedding.lookup(state, ids))
        return embedding.update(state, ids, grads), None

    def batch():
        return embedding.prepare(inputs_for(workload, next(batches)))

    return Program(step, lambda: embedding.init(jax.random.key(0)), batch, has_tables=True)


def ready(model, rows, categories, numbers, **settings) -> Program:
    """A model of `oarlock train`, on a made-up log of Zipf ids and normal numbers."""
    rng = np.random.default_rng(0)
    columns = {f"c{i}": rng.zipf(1.1, rows) % (30 * 4 ** (i % 6)) for i in range(categories)}
    values = {f"n{i}": rng.standard_normal(rows).round(4) for i in range(numbers)}
    label = rng.logistic(size=rows) + columns["c0"] % 2 * (columns["c1"] % 2 - 0.5) > 0
    uses = dict.fromkeys(columns, "category")
    config = Config.of(None, label="label", model=model, columns=uses, **settings)
    with (
        open_sources(pa.table(columns | values | {"label": label}), read_hints(config)) as sources,
        prepare_job(sources, [], config) as job,
    ):
        ranker = job.first.ranker()
        epoch = ranker.epochs(job.first.examples.training)(0)
        batches = [batch for batch in epoch if len(batch["label"]) == len(epoch[-1]["label"])]
    return _of_model(
        models.Model(
            lambda params, batch, _: ranker.loss(params, batch, jnp.zeros(())),
            jax.jit(ranker.init_network)(np.uint32(0), np.float32(0)),
            ranker.dense_optimizer,
            lambda: itertools.cycle(batches),
            ol.Embedding(ranker.features()),
        )
    )


_ = functools.partial
DEVELOPMENT = {
    "mlp a": _(mlp, 384, (600, 900, 900, 20), ADAM),
    "mlp b": _(mlp, 3000, (96, 192, 192, 96, 8), SGD, jax.nn.gelu),
    "mlp c": _(mlp, 48, (1500, 1500, 1500, 40), MOMENTUM, jnp.tanh),
    "mlp d": _(mlp, 1500, (320, 320, 320, 320, 30), ADAM, jax.nn.silu, normalize=True),
    "mlp e": _(mlp, 6000, (200, 400, 400, 50), None),
    "mlp f": _(mlp, 96, (48, 96, 96, 6), ADAM),
    "mlp g": _(mlp, 6000, (300, 320, 340, 30), ADAM, jax.nn.silu, normalize=True),
    "scan a": _(scanned, 320, 192, 6, ADAM),
    "scan b": _(scanned, 768, 160, 5, SGD, remat=True),
    "rnn a": _(recurrent, 48, 160, 40, ADAM),
    "conv a": _(convolutional, 24, 40, (3, 24, 48, 96), MOMENTUM),
    "conv b": _(convolutional, 12, 24, (8, 40, 80), ADAM, shrink="max", residual=True),
    "conv c": _(convolutional, 12, 56, (4, 24, 48), None, window=5, shrink="mean"),
    "conv d": _(convolutional, 40, 20, (2, 20, 40), SGD, shrink="mean"),
    "attention a": _(transformer, layers=1, width=192, heads=3, length=96, batch=6, vocabulary=700),
    "attention b": _(transformer, layers=3, width=96, heads=6, length=192, batch=3, vocabulary=300),
    "attention c": _(transformer, layers=2, width=320, heads=5, length=24, batch=10),
    "attention d": _(transformer, layers=2, width=80, heads=5, length=400, batch=2, vocabulary=600),
    "attention e": _(transformer, layers=2, width=96, heads=3, length=500, batch=3),
    "dlrm a": _(dlrm, 12, 60_000, 24, 1536, 1),
    "dlrm b": _(dlrm, 20, 30_000, 48, 3000, 1),
    "ready a": _(ready, "deepfm", 12_000, 7, 3, batch_size=600, members=3, dim=12),
    "ready b": _(ready, "dlrm", 12_000, 15, 6, batch_size=1500, members=1, dim=20),
    "ready c": _(ready, "dcnv2", 12_000, 18, 0, batch_size=3000, members=2, dim=10),
    "ready d": _(ready, "fm", 12_000, 5, 9, batch_size=300, members=5, dim=6),
    "tables a": _(tables, 10, 150_000, 48, 6000, 1),
    "tables b": _(tables, 3, 600_000, 24, 1500, 30, optimizer=ol.optim.Adam()),
    "tables c": _(tables, 6, 3000, 96, 3000, 6, optimizer=ol.optim.SGD()),
    "tables d": _(tables, 5, 120_000, 40, 3000, 3, kernels="xla"),
}
HELD_OUT = {
    "MLP, wide": _(mlp, 256, (1024, 2048, 2048, 10), ADAM),
    "MLP, large batch": _(mlp, 8192, (128, 256, 128, 16), MOMENTUM),
    "MLP, deep": _(mlp, 512, (256,) * 12, ADAM, jax.nn.gelu, normalize=True),
    "MLP, small": _(mlp, 128, (784, 128, 10), SGD, jnp.tanh),
    "MLP, inference": _(mlp, 2048, (512, 1024, 1024, 100), None, jax.nn.gelu),
    "MLP, scanned": _(scanned, 512, 256, 8, MOMENTUM),
    "MLP, scanned with remat": _(scanned, 1024, 128, 12, ADAM, remat=True),
    "recurrent": _(recurrent, 64, 256, 64, SGD),
    "convolutional, strided": _(convolutional, 32, 32, (3, 32, 64, 128), ADAM),
    "convolutional, max pooling": _(convolutional, 64, 28, (1, 16, 32), SGD, 5, "max"),
    "convolutional, residual": _(convolutional, 16, 32, (3, 32, 64), MOMENTUM, residual=True),
    "convolutional, inference": _(convolutional, 8, 96, (3, 32, 64, 128), None, shrink="max"),
    "transformer": _(transformer),
    "transformer, long": _(transformer, layers=2, width=128, length=512, batch=2),
    "transformer, wide": _(transformer, layers=1, width=512, heads=8, length=64, batch=8),
    "transformer, deep": _(transformer, layers=4, width=128, length=64, batch=16, vocabulary=4096),
    "DLRM": _(dlrm, 26, 400_000, 32, 4096, 1),
    "DLRM, multi-hot": _(dlrm, 8, 200_000, 64, 1024, 10),
    "ready linear": _(ready, "linear", 20_480, 26, 13, batch_size=4096),
    "ready FM": _(ready, "fm", 20_480, 12, 4, batch_size=1024),
    "ready DeepFM": _(ready, "deepfm", 20_480, 12, 4, batch_size=1024),
    "ready DeepFM, small batch": _(ready, "deepfm", 20_480, 8, 2),
    "ready DLRM": _(ready, "dlrm", 20_480, 26, 13, batch_size=4096, members=1, dim=16),
    "ready DCNv2": _(ready, "dcnv2", 20_480, 12, 4, batch_size=1024),
    "tables, one-hot": _(tables, 26, 400_000, 32, 4096, 1),
    "tables, multi-hot": _(tables, 8, 1_000_000, 64, 2048, 20),
    "tables, row-wise": _(tables, 4, 500_000, 128, 8192, 1, optimizer=ol.optim.RowwiseAdagrad()),
    "tables, XLA kernels": _(tables, 8, 100_000, 32, 4096, 1, kernels="xla"),
}
