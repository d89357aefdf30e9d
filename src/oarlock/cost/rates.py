"""The resources that work is counted in, and their prices on some hardware. It needs no JAX."""

import functools
from typing import Any

from oarlock.cost.devices import Hardware

#: The resources that make up memory time. The others make up compute time.
MEMORY = ("memory", "cached", "operands", "packed", "fresh", "row")
#: In FLOPs. A CPU has other routines for a transposed left operand, and for convolutions.
PRODUCTS = ("matmul", "transposed_matmul", "convolution", "transposed_convolution")


@functools.lru_cache(64)
def unit_seconds(hardware: Hardware) -> dict[str, float]:
    """What one unit of each resource takes: as calibrated, or else from the peak rates."""
    matrix, vector = 1 / hardware._matrix_rate("float32"), 1 / hardware._vector_rate
    prices = {
        **dict.fromkeys(PRODUCTS, matrix),
        # Elements.
        "vector": vector,
        "transcendental": 8 * vector,
        "reduction": vector,
        "window": vector,
        "search": vector,
        "running": 4 * vector,
        "shuffle": vector,
        "transpose": vector,
        "gather": vector,
        "scatter": vector,
        # The runs of channels that a convolution reads, and the products in a batch of them.
        "taps": 0,
        "matrices": 0,
        # Comparisons.
        "sort": 16 * vector,
        # Gathered or scattered rows, and those of them that lie outside the cache.
        "index": vector,
        "row": hardware.row_access_s,
        # Bytes: of loops, of those that a CPU finds in its cache, of single products, of batched
        # ones and convolutions, and of memory that a call touches for the first time.
        **dict.fromkeys(("memory", "operands", "packed"), 1 / hardware.memory_bytes_per_s),
        "cached": 1 / hardware.memory_bytes_per_s / 3,
        "fresh": 0,
        "kernel": hardware.op_overhead_s,
        # Each call, and each that is large enough to wake a CPU's other threads.
        "call": hardware.op_overhead_s,
        "wake": 0,
    }
    return prices | dict(hardware.unit_seconds)


def table_usage(
    writes: bool,
    ids: Any,
    bags: Any,
    distinct: Any,
    dim: int,
    arrays: int,
    row_bytes: int,
    swept: Any = 0,
    decays: bool = False,
) -> dict[str, Any]:
    """Of a C++ lookup or update. Counts may be arrays. A repeated row is found in the cache."""
    # Columns beyond a multiple of 8 are done one at a time.
    rows, tail = distinct + swept, dim % 8
    return {
        "memory": 4 * ids + 4 * dim * bags + (1 + writes) * row_bytes * rows,
        # The factors are fitted. Rows are prefetched, but come at half of the streaming rate.
        "cached": 4 * dim * ids + 3 * (1 + writes) * row_bytes * distinct,
        "vector": dim * (2 * ids + 4 * writes * arrays * rows) + 100 * tail * (ids + writes * rows),
        # The decay that l2 has left pending, for each element that is read.
        "transcendental": 10 * decays * (dim + 3 * tail) * (rows if writes else ids),
        "index": (1 + 3 * writes) * ids,
        "row": arrays * distinct / 2,
    }


def collective_s(hardware: Hardware, name: str, size: Any, devices: int) -> Any:
    """The time of a collective on `size` bytes, which is the larger of its input and output."""
    if devices == 1:
        return 0 * size
    if (link := hardware.link_bytes_per_s) is None:
        raise ValueError(f"Hardware {hardware.name!r} needs link_bytes_per_s for several devices.")
    group = min(hardware.devices_per_group or devices, devices)
    network = hardware.network_bytes_per_s or link
    sent, outside = size * (devices - 1) / devices, (devices - group) / (devices - 1)
    if "all_to_all" in name:
        # On a torus, each byte takes up a link at every hop.
        axes = hardware.torus_axes
        hops = max(1, axes * group ** (1 / axes) / 4) if axes else 1
        per_byte = max((1 - outside) * hops / link, outside / network)
    elif "permute" in name:
        sent, per_byte = size, 1 / (network if outside else link / max(2 * hardware.torus_axes, 1))
    else:
        # A group shares its traffic to the others between all of its ports.
        per_byte = max(1 / link, outside / (network * group))
        per_byte *= 1 if "gather" in name or "scatter" in name else 2
    return hardware.link_latency_s + sent * per_byte
