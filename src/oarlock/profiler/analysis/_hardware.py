"""Identifies the devices that a profile was taken on, for its roofline."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from oarlock.cost.devices import Hardware, for_device
from oarlock.profiler.analysis._runs import Operations


class Device(NamedTuple):
    """What a profile says of its devices.

    Attributes:
        name: Such as "TPU v6 Lite", "AMD GPU" or "CPU". It is None for another program's threads.
        hardware: Their peak rates, if those are known.
    """

    name: str | None
    hardware: Hardware | None


def identify_device(operations: Operations) -> Device:
    """Identifies a host's first device. Its rates are the cost model's, or else the file's own."""
    process = operations.runs[0].device
    stats = operations.trace.devices.get(process, {})
    name = stats.get("device_type_string") or stats.get("gpu_device_name")
    if isinstance(name, str):
        hardware = for_device(name)
        return Device(name, _stated_hardware(name, stats) if hardware is None else hardware)
    platform = re.search(r"/device:([A-Z]+)", process)
    if platform is None:
        return Device(None, None)
    return Device(f"{stats.get('device_vendor', '')} {platform[1]}".strip(), None)


def _stated_hardware(name: str, stats: Mapping[str, object]) -> Hardware | None:
    teraflops = _plausible_rate(stats.get("peak_teraflops_per_second"))
    gigabytes = _plausible_rate(stats.get("peak_hbm_bw_gigabytes_per_second"))
    if teraflops is None or gigabytes is None:
        return None
    # A roofline has no use for the size of the memory.
    return Hardware(
        name=name, flops_per_s=teraflops * 1e12, memory_bytes=1, memory_bytes_per_s=gigabytes * 1e9
    )


def _plausible_rate(stat: object) -> float | None:
    return stat if isinstance(stat, float) and 1 <= stat < 1e9 else None
