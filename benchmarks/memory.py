"""The peak memory of `init`, and a step's temporaries, for both kernel back ends on Linux."""

import dataclasses
import multiprocessing
import re
from pathlib import Path

import jax
from ours import embedding_for, inputs_for, step_for
from workloads import WORKLOADS, Workload

import oarlock as ol

MB = 1e6


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def init_peak(workload: Workload, kernels: str, options: dict) -> float:
    """The growth of a new process's peak resident memory, over the size of the state."""
    key = jax.block_until_ready(jax.random.key(0))
    before = resident_bytes("VmRSS")
    state = jax.block_until_ready(embedding_for(workload, kernels, **options).init(key))
    return (resident_bytes("VmHWM") - before) / sum(x.nbytes for x in jax.tree.leaves(state))


def temporary_bytes(workload: Workload, kernels: str, returns_vectors: bool) -> int:
    embedding = embedding_for(workload, kernels)

    def returning(state, ids):
        vectors = embedding.lookup(state, ids)
        grads = {name: jax.numpy.ones(x.shape) for name, x in vectors.items()}
        return embedding.update(state, ids, grads), vectors

    step = jax.jit(returning, donate_argnums=0) if returns_vectors else step_for(embedding)
    state = jax.eval_shape(embedding.init, jax.random.key(0))
    ids = embedding.prepare(inputs_for(workload, next(workload.batches())))
    return step.lower(state, ids).compile().memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    one_table = dataclasses.replace(WORKLOADS["multi-hot"], tables=1, rows=8_000_000)
    cases = {name: (workload, {}) for name, workload in WORKLOADS.items()}
    cases["one bfloat16 table, SGD"] = one_table, {"optimizer": ol.optim.SGD(), "dtype": "bfloat16"}
    for kernels in ("native", "xla"):
        for name, (workload, options) in cases.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                ratio = pool.apply(init_peak, (workload, kernels, options))
            print(f"{kernels}, {name}: init peaks at {ratio:.2f}x the state")
        for name, workload in WORKLOADS.items():
            tenth = dataclasses.replace(workload, rows=workload.rows // 10)
            weight_bytes = workload.tables * workload.rows * workload.dim * 4
            print(
                f"{kernels}, {name}: temporaries of "
                f"{temporary_bytes(workload, kernels, False) / MB:.0f} MB; "
                f"{temporary_bytes(workload, kernels, True) / MB:.0f} MB returning its vectors; "
                f"{temporary_bytes(tenth, kernels, False) / MB:.0f} MB with a tenth of the rows. "
                f"The weights take {weight_bytes / MB:.0f} MB."
            )
