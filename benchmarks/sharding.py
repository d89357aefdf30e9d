"""Memory and traffic per device with row-sharded tables, read from programs for virtual CPUs."""

import dataclasses
import math
import re

import jax
import numpy as np
from ours import embedding_for, inputs_for, step_for
from workloads import WORKLOADS

COLLECTIVE = r"= (.*?) (?:all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute)\("


def exchanged_bytes(program: str) -> int:
    """What the collectives deliver to one device. A loop counts once, as in an ordinary step."""
    results = " ".join(re.findall(COLLECTIVE, program))
    shapes = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", results)
    return sum(int(b) // 8 * math.prod(int(n) for n in s.split(",") if n) for b, s in shapes)


def total_bytes(memory) -> int:
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return kept + memory.temp_size_in_bytes


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 256)
    key, base = jax.random.key(0), WORKLOADS["one-hot"]
    for devices in (8, 64, 256):
        # Each device gets the one-hot workload's rows and batch. No table is allocated.
        workload = dataclasses.replace(base, rows=base.rows * devices, batch=base.batch * devices)
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], "model")
        embedding = embedding_for(workload, mesh=mesh, sharding="rows")
        raw = np.random.default_rng(0).integers(0, workload.rows, (workload.tables, workload.batch))
        ids = embedding.prepare(inputs_for(workload, raw))
        init = jax.jit(embedding.init).lower(key).compile()
        step = step_for(embedding).lower(init.out_info, ids).compile()
        share = workload.tables * workload.rows * workload.dim * 8 / devices
        print(
            f"{devices:3} devices: init {total_bytes(init.memory_analysis()) / share:.3f}x and a "
            f"step {total_bytes(step.memory_analysis()) / share:.3f}x of state / devices; "
            f"{exchanged_bytes(step.as_text()) / 1e6:.1f} MB exchanged per device",
            flush=True,
        )
