"""Table steps on a GPU: the CUDA kernels beside the XLA ones, PyTorch, dense JAX and the floor.

It needs CUDA builds of JAX and PyTorch in one environment. A step is a lookup and an update with a
given gradient, as in the published figures for FBGEMM. `--rehearse` runs the same code at a tiny
size on a CPU, with the C++ kernels.
"""

import argparse
import functools
import gc
import itertools
import time
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from ours import embedding_for, inputs_for
from workloads import GRADIENT_SCALE, INITIAL_ACCUMULATOR, LEARNING_RATE, WORKLOADS, Workload

import oarlock as ol

#: The shape for which NVIDIA/recsys-examples publishes FBGEMM's times on an H100.
PUBLISHED = Workload(tables=10, rows=1_677_721, dim=128, batch=104_857, ids_per_bag=1, rule="SGD")
CASES = {
    **WORKLOADS,
    "published, SGD": PUBLISHED,
    "published, Adam": replace(PUBLISHED, rule="Adam"),
}
#: These show what skew costs the kernels, so only they run them.
SKEWS = {
    "published, SGD, uniform ids": replace(PUBLISHED, exponent=0.0),
    "published, SGD, one hot id": replace(PUBLISHED, exponent=np.inf),
}
#: By rule, its slots.
SLOTS = {"SGD": 0, "Adagrad": 1, "Adam": 2}
#: Steps take turns with this many batches, so that the cache does not hold a step's rows.
BATCHES = 8
ROUNDS = 5
CHECKED_STEPS = 3


@dataclass
class Inputs:
    """What every side starts from. All tables have the same weights, and the same gradient."""

    workload: Workload
    batches: list[np.ndarray]
    weights: np.ndarray
    gradient: np.ndarray

    @classmethod
    def of(cls, workload: Workload):
        batches = list(itertools.islice(workload.batches(), BATCHES))
        # It is positive, so that no sum cancels and leaves only its rounding error to compare.
        gradient = 0.5 + np.random.default_rng(0).random((workload.batch, workload.dim), np.float32)
        return cls(workload, batches, workload.weights(0), GRADIENT_SCALE * gradient)

    def stacked_rows(self, batch):
        """The [bags, ids_per_bag] rows of a batch, with all tables one below the other."""
        rows = batch + self.workload.rows * np.arange(len(batch))[:, None]
        return rows.reshape(-1, self.workload.ids_per_bag)

    def distinct_rows(self):
        return sum(len(np.unique(ids)) for ids in self.batches[0])

    def bytes_moved(self):
        """The least for a step, with a cache that holds whatever one kernel needs twice."""
        workload = self.workload
        # A row is read to look it up, then read and written with its slots. A vector is written,
        # and its gradient is read.
        rows = self.distinct_rows() * (3 + 2 * SLOTS[workload.rule])
        return 4 * workload.dim * (rows + 2 * workload.tables * workload.batch)


class Oarlock:
    def __init__(self, inputs: Inputs, kernels: str):
        workload = self.workload = inputs.workload
        adam = ol.optim.Adam(LEARNING_RATE, eps=1e-8) if workload.rule == "Adam" else None
        embedding = self.embedding = embedding_for(workload, kernels, adam)
        weights = dict.fromkeys(embedding.tables, inputs.weights)
        self.state = embedding.init(jax.random.key(0), weights=weights)
        self.grads = {name: jnp.array(inputs.gradient) for name in embedding.features}

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state, ids, grads):
            vectors = embedding.lookup(state, ids)
            return embedding.update(state, ids, grads), vectors

        self.compiled = step

    def on_host(self, batch):
        return inputs_for(self.workload, batch)

    def to_device(self, ids):
        return self.embedding.prepare(ids)

    def step(self, ids):
        self.state, self.vectors = self.compiled(self.state, ids, self.grads)

    def wait(self):
        jax.block_until_ready((self.state, self.vectors))

    def last_table(self, ids):
        name = max(self.embedding.tables)
        return np.vstack([self.embedding.weights(self.state, name, ids), self.vectors[name]])


class DenseJax:
    """The usual way: a gradient as large as the tables, and Optax."""

    def __init__(self, inputs: Inputs):
        workload = self.workload = inputs.workload
        self.on_host = inputs.stacked_rows
        optimizer = {
            "SGD": optax.sgd(LEARNING_RATE),
            "Adagrad": optax.adagrad(LEARNING_RATE, INITIAL_ACCUMULATOR, eps=0.0),
            "Adam": optax.adam(LEARNING_RATE),
        }[workload.rule]
        tables = jnp.tile(jnp.array(inputs.weights), (workload.tables, 1))
        self.state = tables, optimizer.init(tables)
        self.gradient = jnp.tile(jnp.array(inputs.gradient), (workload.tables, 1))

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state, ids, gradient):
            tables, slots = state
            vectors, backward = jax.vjp(lambda tables: tables[ids].sum(1), tables)
            updates, slots = optimizer.update(*backward(gradient), slots)
            return (tables + updates, slots), vectors

        self.compiled = step

    def to_device(self, ids):
        return jax.device_put(ids)

    def step(self, ids):
        self.state, self.vectors = self.compiled(self.state, ids, self.gradient)

    def wait(self):
        jax.block_until_ready((self.state, self.vectors))

    def last_table(self, ids):
        rows = self.state[0][ids + (self.workload.tables - 1) * self.workload.rows]
        return np.vstack([rows, self.vectors[-self.workload.batch :]])


class PyTorch:
    """All tables in one sparse EmbeddingBag, which is its fastest form."""

    def __init__(self, inputs: Inputs, device: str):
        workload = self.workload = inputs.workload
        self.on_host = inputs.stacked_rows
        self.device = device
        tables = self.to_device(inputs.weights).repeat(workload.tables, 1)
        self.gradient = self.to_device(inputs.gradient).repeat(workload.tables, 1)
        self.bag = torch.nn.EmbeddingBag.from_pretrained(
            tables, freeze=False, mode="sum", sparse=True
        )
        adagrad = functools.partial(
            torch.optim.Adagrad, initial_accumulator_value=INITIAL_ACCUMULATOR
        )
        rules = {"SGD": torch.optim.SGD, "Adagrad": adagrad, "Adam": torch.optim.SparseAdam}
        self.optimizer = rules[workload.rule](list(self.bag.parameters()), LEARNING_RATE)

    def to_device(self, array):
        return torch.from_numpy(array).to(self.device)

    def step(self, ids):
        self.optimizer.zero_grad()
        self.vectors = self.bag(ids)
        self.vectors.backward(self.gradient)
        self.optimizer.step()

    def wait(self):
        synchronize(self.device)

    def last_table(self, ids):
        rows = self.bag.weight[ids + (self.workload.tables - 1) * self.workload.rows]
        return torch.cat([rows, self.vectors[-self.workload.batch :]]).detach().cpu().numpy()


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def median_ms(step, arguments, wait) -> float:
    """Queues a round of steps before it waits, as a training loop does."""
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        for argument in arguments:
            step(argument)
        wait()
        times.append((time.perf_counter() - start) / len(arguments))
    return 1000 * float(np.median(times[1:]))


@dataclass
class Result:
    #: Some rows of the last table after a few steps, and the last of those steps' vectors.
    values: np.ndarray
    on_device_ms: float
    from_host_ms: float


def measure(side, inputs: Inputs) -> Result:
    on_host = [side.on_host(batch) for batch in inputs.batches]
    on_device = [side.to_device(ids) for ids in on_host]
    # On one batch, lazy and dense Adam agree.
    for _ in range(CHECKED_STEPS):
        side.step(on_device[0])
    ids = np.concatenate([inputs.batches[0][-1], np.arange(100)])
    values = side.last_table(ids)
    assert np.abs(values[: len(ids)] - inputs.weights[ids]).max() > 1e-4, "nothing moved"
    return Result(
        values,
        median_ms(side.step, on_device * 2, side.wait),
        median_ms(lambda ids: side.step(side.to_device(ids)), on_host * 2, side.wait),
    )


def copy_bytes_per_s(device: str) -> float:
    """The measured rate of a copy on the device, counting the bytes read and those written."""
    source = torch.rand(2**28 if device == "cuda" else 2**20, device=device)
    target = source.clone()
    copy_ms = median_ms(target.copy_, [source] * 10, lambda: synchronize(device))
    return 2 * source.nbytes / (copy_ms / 1000)


def report(name: str, inputs: Inputs, results: dict[str, Result], bytes_per_s: float) -> None:
    first, *others = results.values()
    for other in others:
        np.testing.assert_allclose(first.values, other.values, rtol=1e-3, atol=1e-4)
    floor_ms = 1000 * inputs.bytes_moved() / bytes_per_s
    print(f"{name}: {inputs.distinct_rows():,} distinct rows, floor {floor_ms:.3f} ms")
    for side, result in results.items():
        print(
            f"  {side:16} {result.on_device_ms:8.3f} ms, {result.on_device_ms / floor_ms:6.1f}x "
            f"the floor; from ids on the host {result.from_host_ms:8.3f} ms",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    is_rehearsal = parser.parse_args().rehearse
    device, kernels = ("cpu", "native") if is_rehearsal else ("cuda", "cuda")
    shrunk = {"tables": 2, "rows": 500, "batch": 64} if is_rehearsal else {}
    cases = {name: Inputs.of(replace(case, **shrunk)) for name, case in (CASES | SKEWS).items()}

    # The sides do not fit on a card together, and JAX keeps what it has taken. So PyTorch runs
    # before JAX starts.
    bytes_per_s = copy_bytes_per_s(device)
    pytorch = {}
    for name in CASES:
        pytorch[name] = measure(PyTorch(cases[name], device), cases[name])
        gc.collect()
        torch.cuda.empty_cache()

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}")
    print(f"A copy moves {bytes_per_s / 1e12:.2f} TB/s.")
    for name, inputs in cases.items():
        sides = {f"Oarlock, {kernels}": functools.partial(Oarlock, kernels=kernels)}
        if name in CASES:
            sides["Oarlock, xla"] = functools.partial(Oarlock, kernels="xla")
            sides["dense JAX"] = DenseJax
        results = {}
        for side, make in sides.items():
            results[side] = measure(make(inputs), inputs)
            gc.collect()
        if name in pytorch:
            results["PyTorch"] = pytorch[name]
        report(name, inputs, results, bytes_per_s)


if __name__ == "__main__":
    main()
