"""The memory of `init` and of a step, compiled for TPUs without one. Run by `make tpu-compile`."""

import os

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from ours import embedding_for, inputs_for, step_for
from workloads import Workload

from oarlock.embedding.kernels import row_access

LIMIT = 0.1
CASES = [
    *(("v5e:2x2", dim, "float32") for dim in (32, 56, 64, 100, 128, 160)),
    *(("v5e:2x2", dim, "bfloat16") for dim in (64, 128)),
    *((chips, 64, "float32") for chips in ("v4:2x2x1", "v5p:2x2x1", "v6e:2x2")),
]


def temporaries(chips: str, dim: int, dtype: str) -> list[float]:
    """Of `init` and of a step, over the size of one device's weights."""
    devices = topologies.get_topology_desc(chips, "tpu").devices[:4]
    workload = Workload(tables=1, rows=8_000_001, dim=dim, batch=1024, ids_per_bag=1)
    mesh, stand_in = Mesh(devices, "x"), Mesh(jax.devices("cpu")[: len(devices)], "x")
    embedding, twin = (embedding_for(workload, mesh=m, dtype=dtype) for m in (mesh, stand_in))

    def on_tpu(x):
        spec = getattr(x.sharding, "spec", jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    ids = jax.tree.map(on_tpu, twin.prepare(inputs_for(workload, next(workload.batches()))))
    init = jax.jit(embedding.init).lower(on_tpu(jax.random.key(0))).compile()
    step = step_for(embedding).lower(init.out_info, ids).compile()
    size = workload.rows * dim * jax.numpy.dtype(dtype).itemsize / len(devices)
    return [program.memory_analysis().temp_size_in_bytes / size for program in (init, step)]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    worst = 0.0
    for case in CASES:
        init, step = temporaries(*case)
        print(*case, f"temporaries: init {init:.2f}x, step {step:.2f}x of the weights", flush=True)
        worst = max(worst, init, step)
    row_access.PACKING_PLATFORMS = ()
    print(f"Without packing, a step of dim 64: {temporaries('v5e:2x2', 64, 'float32')[1]:.2f}x")
    raise SystemExit(worst > LIMIT)
