"""The devices that Oarlock knows by name, with fixed figures for each.

To add one, give it an entry in `CATALOGUE`, a pattern in `_REPORTED_NAMES`, and a row in the table
of docs/guides/planner.md.
"""

import dataclasses
import re

from oarlock.cost._hardware import Hardware


def _tpu(
    name: str, *, tflops: float, gb: int, gb_per_s: float, link_gb_per_s: float, torus_axes: int
) -> Hardware:
    """A TPU chip. `tflops` is for bfloat16, and `link_gb_per_s` for one link in one direction."""
    links = 2 * torus_axes
    return Hardware(
        name=name,
        platform="tpu",
        flops_per_s=tflops * 1e12,
        memory_bytes=gb * 10**9,
        memory_bytes_per_s=gb_per_s * 1e9,
        link_bytes_per_s=links * link_gb_per_s * 1e9,
        torus_axes=torus_axes,
        # These two are assumed, as are the defaults for latency and overhead.
        vector_flops_per_s=6e12,
        row_access_s=1e-8,
    )


def _gpu(
    name: str,
    *,
    tflops: float,
    vector_tflops: float,
    gb: int,
    gb_per_s: float,
    nvlink_gb_per_s: float,
    port_gbit_per_s: float,
) -> Hardware:
    """An NVIDIA GPU in a machine of eight, each with a network port, as in a DGX.

    `tflops` is for bfloat16, and `nvlink_gb_per_s` for both directions together.
    """
    return Hardware(
        name=name,
        flops_per_s=tflops * 1e12,
        # JAX multiplies float32 as TF32, at half the rate.
        float32_flops_per_s=tflops * 1e12 / 2,
        vector_flops_per_s=vector_tflops * 1e12,
        memory_bytes=gb * 10**9,
        memory_bytes_per_s=gb_per_s * 1e9,
        link_bytes_per_s=nvlink_gb_per_s * 1e9 / 2,
        devices_per_group=8,
        network_bytes_per_s=port_gbit_per_s * 1e9 / 8,
        # These two are assumed.
        op_overhead_s=4e-6,
        row_access_s=1e-10,
    )


#: The figures are from Google Cloud's TPU pages, and from NVIDIA's datasheets of the SXM parts.
CATALOGUE = {
    chip.name: chip
    for chip in (
        _tpu("tpu-v4", tflops=275, gb=32, gb_per_s=1200, link_gb_per_s=45, torus_axes=3),
        _tpu("tpu-v5e", tflops=197, gb=16, gb_per_s=819, link_gb_per_s=45, torus_axes=2),
        _tpu("tpu-v5p", tflops=459, gb=95, gb_per_s=2765, link_gb_per_s=90, torus_axes=3),
        _tpu("tpu-v6e", tflops=918, gb=32, gb_per_s=1638, link_gb_per_s=90, torus_axes=2),
        _gpu(
            "a100",
            tflops=312,
            vector_tflops=19.5,
            gb=80,
            gb_per_s=2039,
            nvlink_gb_per_s=600,
            port_gbit_per_s=200,
        ),
        _gpu(
            "h100",
            tflops=989,
            vector_tflops=67,
            gb=80,
            gb_per_s=3350,
            nvlink_gb_per_s=900,
            port_gbit_per_s=400,
        ),
        _gpu(
            "h200",
            tflops=989,
            vector_tflops=67,
            gb=141,
            gb_per_s=4800,
            nvlink_gb_per_s=900,
            port_gbit_per_s=400,
        ),
    )
}

#: Patterns for the names that JAX and profiles report, each with its entry in the catalogue. They
#: leave out the variants whose figures differ, such as PCIe cards.
_REPORTED_NAMES = {
    r"tpu ?v4(?! ?(lite|i))": "tpu-v4",
    r"tpu ?v5 ?(lite|e)": "tpu-v5e",
    r"tpu ?v5p?$": "tpu-v5p",
    r"tpu ?v6 ?(lite|e)": "tpu-v6e",
    r"\ba100\b(?!.*(pcie|40gb))": "a100",
    r"\bh100\b(?!.*(pcie|nvl))": "h100",
    r"\bh200\b(?!.*nvl)": "h200",
}

#: Seconds for one unit of each resource, as calibrated on two cores of an AMD EPYC (Zen 3) with
#: AVX2. `_resources.RESOURCES` says what the units are.
_CPU_PRICES = {
    "matmul": 6e-12,
    "transposed_matmul": 6e-12,
    "convolution": 7e-12,
    "transposed_convolution": 1.5e-11,
    "vector": 1e-11,
    "transcendental": 2.5e-10,
    "reduction": 1e-10,
    "window": 5e-11,
    "search": 2.4e-9,
    "running": 7e-9,
    "shuffle": 1e-10,
    "transpose": 1e-9,
    "gather": 3e-10,
    "scatter": 1e-10,
    "taps": 1.5e-9,
    "matrices": 3e-7,
    "sort": 1.8e-8,
    "index": 1.2e-9,
    "row": 2e-8,
    "memory": 3e-11,
    "cached": 1.2e-11,
    "operands": 6e-11,
    "packed": 1.6e-10,
    "fresh": 3e-10,
    "kernel": 2e-7,
    "call": 2.5e-5,
    "wake": 1.5e-4,
}

#: A typical CPU, which calibration starts from. Its rates and sizes are round, assumed figures.
_TYPICAL_CPU = Hardware(
    name="cpu",
    platform="cpu",
    flops_per_s=150e9,
    vector_flops_per_s=30e9,
    memory_bytes=16 * 10**9,
    memory_bytes_per_s=40e9,
    link_bytes_per_s=10e9,
    link_latency_s=2e-5,
    is_shared=True,
    cache_bytes=2**24,
    unit_seconds=_CPU_PRICES,
)
#: CPU processes exchange data through Gloo, over TCP, for which these figures are assumed.
_NETWORKED_CPU = dataclasses.replace(_TYPICAL_CPU, link_latency_s=1e-3, link_bytes_per_s=2e9)


def for_device(name: str) -> Hardware | None:
    """The entry for a name such as "TPU v6 Lite" or "NVIDIA H100 80GB HBM3", if there is one."""
    for pattern, entry in _REPORTED_NAMES.items():
        if re.search(pattern, name.strip().lower()):
            return CATALOGUE[entry]
    return None


def nominal(platform: str, device_name: str, processes: int = 1) -> Hardware:
    """A device's entry, or else a typical device of its platform.

    The result depends on no measurement, so all processes of a job get the same one.
    """
    if platform == "cpu" and processes > 1:
        return _NETWORKED_CPU
    known = for_device(device_name)
    if known is not None:
        return known
    if platform == "cpu":
        return _TYPICAL_CPU
    return CATALOGUE["tpu-v5e" if platform == "tpu" else "a100"]
