"""What work costs on some hardware: the prices of resources, table kernels and collectives.

The estimator and the table planner both price with these functions, so that they agree.
`_resources.RESOURCES` says what a unit of each resource is.
"""

import functools

from oarlock.cost._hardware import Hardware, matrix_rate, vector_rate
from oarlock.cost._resources import PRODUCTS, STREAMED

#: What one unit of a resource costs in elementwise operations, on a device that is not calibrated.
#: These ratios are assumed.
_VECTOR_OPERATIONS = {
    "vector": 1,
    "transcendental": 8,
    "reduction": 1,
    "window": 1,
    "search": 1,
    "running": 4,
    "shuffle": 1,
    "transpose": 1,
    "gather": 1,
    "scatter": 1,
    "sort": 16,
    "index": 1,
}
#: How many times faster than main memory the cache of such a device is. Assumed.
_CACHE_SPEEDUP = 3
#: Resources that cost nothing unless calibration finds a price, as it does on a CPU.
_ONLY_CALIBRATED = ("taps", "matrices", "fresh", "wake")

#: The bytes of an id, and of an element of a pooled vector or of its gradient.
_ID_BYTES = 4
_FLOAT_BYTES = 4
#: The C++ kernels handle this many columns at once, and those left over one at a time.
_SIMD_COLUMNS = 8

# The factors below are fitted to timings of the C++ table kernels on a CPU.
#: Prefetched rows come at half of the streaming rate. That is charged as so many cached bytes for
#: each of their bytes.
_CACHED_BYTES_PER_ROW_BYTE = 3
#: The operations with which an optimizer steps one element of one of a row's arrays.
_OPERATIONS_PER_STEP = 4
#: The operations that one left-over column costs, for each id and for each written row.
_OPERATIONS_PER_TAIL_COLUMN = 100
#: The transcendental units that it takes to apply l2's pending decay to one element, and how many
#: more elements a left-over column counts as.
_TRANSCENDENTALS_PER_DECAY = 10
_DECAYS_PER_TAIL_COLUMN = 3
#: How many indexings of each id an update costs. A lookup costs one.
_INDEXINGS_PER_UPDATED_ID = 4


@functools.lru_cache(64)
def unit_seconds(hardware: Hardware) -> dict[str, float]:
    """Seconds for one unit of each resource: as calibrated, or else from the peak rates."""
    vector_s = 1 / vector_rate(hardware)
    byte_s = 1 / hardware.memory_bytes_per_s
    return {
        **dict.fromkeys(PRODUCTS, 1 / matrix_rate(hardware, "float32")),
        **{resource: count * vector_s for resource, count in _VECTOR_OPERATIONS.items()},
        **dict.fromkeys(STREAMED, byte_s),
        **dict.fromkeys(_ONLY_CALIBRATED, 0),
        "cached": byte_s / _CACHE_SPEEDUP,
        "row": hardware.row_access_s,
        "kernel": hardware.op_overhead_s,
        "call": hardware.op_overhead_s,
        **hardware.unit_seconds,
    }


def table_usage(
    writes: bool,
    ids: float,
    bags: float,
    distinct: float,
    dim: int,
    arrays: int,
    row_bytes: int,
    swept: float = 0,
    decays: bool = False,
) -> dict[str, float]:
    """What one call of a C++ table kernel uses of each resource.

    A row comes from main memory once, and is found in the cache when its id repeats.

    Args:
        writes: Whether it is an update, and not a lookup.
        ids: How many ids it gets.
        bags: How many pooled vectors it writes, or how many gradients it reads.
        distinct: How many different rows those ids name.
        dim: The width of a row.
        arrays: In how many arrays a row is touched: the weights, and the optimizer's slots.
        row_bytes: The bytes of one row in all of those arrays.
        swept: The rows that are stepped whether or not an id names them, as by non-lazy Adam.
        decays: Whether the table has an l2 penalty, whose decay is applied when a row is touched.
    """
    touched_rows = distinct + swept
    written_rows = touched_rows if writes else 0
    passes = 2 if writes else 1
    tail_columns = dim % _SIMD_COLUMNS

    batch_bytes = _ID_BYTES * ids + _FLOAT_BYTES * dim * bags
    prefetch_bytes = _CACHED_BYTES_PER_ROW_BYTE * passes * row_bytes * distinct
    # Each element of each id's row takes a multiplication and an addition.
    operations_per_column = 2 * ids + _OPERATIONS_PER_STEP * arrays * written_rows
    tail_operations = _OPERATIONS_PER_TAIL_COLUMN * tail_columns * (ids + written_rows)
    decayed_elements = 0.0
    if decays:
        decayed_rows = touched_rows if writes else ids
        decayed_elements = (dim + _DECAYS_PER_TAIL_COLUMN * tail_columns) * decayed_rows
    return {
        "memory": batch_bytes + passes * row_bytes * touched_rows,
        "cached": _FLOAT_BYTES * dim * ids + prefetch_bytes,
        "vector": dim * operations_per_column + tail_operations,
        "transcendental": _TRANSCENDENTALS_PER_DECAY * decayed_elements,
        "index": _INDEXINGS_PER_UPDATED_ID * ids if writes else ids,
        # Only half of the cache misses are charged, since rows are prefetched.
        "row": arrays * distinct / 2,
    }


def collective_s(hardware: Hardware, name: str, size: float, devices: int) -> float:
    """The seconds that a collective takes.

    Args:
        hardware: One of the devices.
        name: The collective's name in a jaxpr or in HLO, such as "psum" or "all_to_all".
        size: The bytes of one device's input or of its output, whichever is larger.
        devices: How many devices take part.

    Raises:
        ValueError: If there are several devices, and the hardware has no rate for its links.
    """
    if devices == 1:
        return 0
    link_rate = hardware.link_bytes_per_s
    if link_rate is None:
        raise ValueError(f"Hardware {hardware.name!r} needs link_bytes_per_s for several devices.")
    network_rate = (
        link_rate if hardware.network_bytes_per_s is None else hardware.network_bytes_per_s
    )
    group_size = devices
    if hardware.devices_per_group is not None:
        group_size = min(hardware.devices_per_group, devices)
    # The share of a device's peers that it reaches only through the network.
    remote_share = (devices - group_size) / (devices - 1)
    sent_bytes = size * (devices - 1) / devices

    if "all_to_all" in name:
        hops = _mean_hops(hardware.torus_axes, group_size)
        byte_s = max((1 - remote_share) * hops / link_rate, remote_share / network_rate)
    elif "permute" in name:
        # All of the data goes to one peer, which on a torus uses just one of the links.
        sent_bytes = size
        links = max(2 * hardware.torus_axes, 1)
        byte_s = 1 / (network_rate if remote_share else link_rate / links)
    else:
        # This is a ring. A group spreads its traffic to other groups over all of its ports.
        byte_s = max(1 / link_rate, remote_share / (network_rate * group_size))
        if "gather" not in name and "scatter" not in name:
            # An all-reduce is a reduce-scatter and then an all-gather.
            byte_s *= 2
    return hardware.link_latency_s + sent_bytes * byte_s


def _mean_hops(torus_axes: int, devices: int) -> float:
    """How many links a byte takes up on its way: a quarter of each axis of a torus, on average."""
    if not torus_axes:
        return 1
    return max(1, torus_axes * devices ** (1 / torus_axes) / 4)
