"""Compiles steps on the CUDA kernels with XLA's real GPU compiler, and checks their memory.

It needs JAX's CUDA plugin and nvcc, but no card. Nothing is run.
"""

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from ours import embedding_for, inputs_for, step_for
from workloads import Workload

import oarlock as ol
from oarlock.embedding.kernels.cuda import library

#: What the compiler would ask of an H100, as the text of a `GpuTargetConfigProto`.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3352000000000
}
"""
#: The most that a step's temporaries may be, over the size of one device's weights.
LIMIT = 0.05
WORKLOAD = Workload(tables=2, rows=8_000_000, dim=64, batch=1024, ids_per_bag=4)
#: The devices, the sharding, the type and the optimizer.
CASES = [
    (1, None, "float32", ol.optim.SGD(0.1)),
    (1, None, "bfloat16", ol.optim.RowwiseAdagrad(0.1, l2=0.1)),
    (1, None, "float16", ol.optim.Adam(0.1, lazy=False)),
    *((4, how, "float32", ol.optim.Adagrad(0.1)) for how in ("rows", "columns", "replicated")),
]


def temporaries(devices, sharding, dtype, optimizer) -> float:
    mesh, stand_in = Mesh(devices, "x"), Mesh(jax.devices("cpu")[: len(devices)], "x")
    embedding, twin = (
        embedding_for(WORKLOAD, "cuda", optimizer, m, dtype=dtype, sharding=sharding)
        for m in (mesh, stand_in)
    )

    def on_gpu(x):
        spec = getattr(x.sharding, "spec", jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    ids = twin.prepare(inputs_for(WORKLOAD, next(WORKLOAD.batches())))
    state = jax.jit(twin.init).lower(jax.random.key(0)).compile().out_info
    step = step_for(embedding).lower(*jax.tree.map(on_gpu, (state, ids))).compile()
    assert "oarlock_cuda_update" in step.as_text()
    size = WORKLOAD.tables * WORKLOAD.rows * WORKLOAD.dim * jnp.dtype(dtype).itemsize
    return step.memory_analysis().temp_size_in_bytes / (size / len(devices))


def load_without_card() -> library.Library:
    loaded = library.Library(library.PATH)
    loaded.register("CUDA")
    return loaded


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.devices()  # This finds the plugin.
    library.load = load_without_card
    cards = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x4")
    worst = 0.0
    for count, sharding, dtype, optimizer in CASES:
        share = temporaries(cards.devices[:count], sharding, dtype, optimizer)
        case = f"{count} x H100, {sharding or 'whole'}, {dtype}, {type(optimizer).__name__}"
        print(f"{case}: temporaries are {share:.3f}x the weights", flush=True)
        worst = max(worst, share)
    raise SystemExit(worst > LIMIT)
