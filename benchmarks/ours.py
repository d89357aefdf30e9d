"""Oarlock on a workload."""

import functools

import jax
import numpy as np
from workloads import GRADIENT_SCALE, INITIAL_ACCUMULATOR, LEARNING_RATE, Workload

import oarlock as ol

ADAGRAD = ol.optim.Adagrad(LEARNING_RATE, initial_accumulator_value=INITIAL_ACCUMULATOR)


def embedding_for(
    workload: Workload, kernels="auto", optimizer=ADAGRAD, mesh=None, **table
) -> ol.Embedding:
    names = [f"t{i:02}" for i in range(workload.tables)]
    tables = [ol.Table(name, workload.rows, workload.dim, optimizer, **table) for name in names]
    return ol.Embedding({t.name: ol.Feature(t, "sum") for t in tables}, mesh, kernels=kernels)


def inputs_for(workload: Workload, batch: np.ndarray) -> dict:
    lengths = np.full(workload.batch, workload.ids_per_bag)
    return {
        f"t{i:02}": ids if workload.ids_per_bag == 1 else ol.Bags(ids, lengths)
        for i, ids in enumerate(batch)
    }


def step_for(embedding: ol.Embedding):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids):
        vectors = embedding.lookup(state, ids)
        return embedding.update(state, ids, jax.tree.map(lambda v: v * GRADIENT_SCALE, vectors))

    return step


class Oarlock:
    """A step is `prepare`, `lookup` and `update`."""

    def __init__(self, workload: Workload, **options):
        self.workload = workload
        self.embedding = embedding_for(workload, **options)
        weights = {f"t{i:02}": workload.weights(i) for i in range(workload.tables)}
        self.state = self.embedding.init(jax.random.key(0), weights=weights)
        self.compiled = step_for(self.embedding)

    def inputs(self, batch):
        return inputs_for(self.workload, batch)

    def step(self, inputs):
        self.state = self.compiled(self.state, self.embedding.prepare(inputs))
        jax.block_until_ready(self.state)

    def rows(self, table, ids):
        name = f"t{table:02}"
        slots = self.embedding.slots(self.state, name, ids)
        return np.stack([self.embedding.weights(self.state, name, ids), slots["accumulator"]])
