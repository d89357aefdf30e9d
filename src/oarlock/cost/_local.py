"""The device that JAX uses here, calibrated once and remembered in the user's cache folder."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import platform
from pathlib import Path

import jax

from oarlock._base import cache
from oarlock._base.files import replacing
from oarlock._compat import first_device
from oarlock.cost import host
from oarlock.cost.devices import Hardware, nominal

#: Raise it when the resources or the micro-benchmarks change.
_VERSION = 1
_QUIETER = 0.2


@functools.cache
def local() -> Hardware:
    device = first_device()
    base = nominal(device.platform, device.device_kind)
    memory = (device.memory_stats() or {}).get("bytes_limit") or host.memory_bytes()
    base = dataclasses.replace(base, name="local", memory_bytes=memory)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(cache_file().read_text())
        # Prices from a busy machine are kept only until it is quieter.
        if (quieter := saved["free_share"] + _QUIETER) > 1 or host.free_share() < quieter:
            return _calibrated(base, saved["unit_seconds"])
    from oarlock.cost._calibrate import calibrate

    before, prices = host.free_share(), calibrate(base)
    share = min(before, host.free_share())
    saved = {"version": _VERSION, "free_share": share, "unit_seconds": prices}
    # Where the folder cannot be written, the next process calibrates again.
    with contextlib.suppress(OSError):
        cache_file().parent.mkdir(parents=True, exist_ok=True)
        with replacing(cache_file()) as partial:
            partial.write_text(json.dumps(saved, indent=1))
    return _calibrated(base, prices)


def cache_file() -> Path:
    """Machines may share a home folder, so the name depends on what the rates do."""
    cores, flags = host.cores(), os.environ.get("XLA_FLAGS", "")
    machine = platform.node(), cores, first_device().device_kind, jax.__version__, flags
    digest = hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
    return cache.folder() / f"local-v{_VERSION}-{digest}.json"


def _calibrated(base: Hardware, prices: dict[str, float]) -> Hardware:
    """The peak rates, which a roofline uses, follow from the prices."""
    base = dataclasses.replace(base, unit_seconds=prices)
    single = 1 / (prices["matmul"] or 1 / base._matrix_rate("float32"))
    return dataclasses.replace(
        base,
        flops_per_s=single * base.flops_per_s / base._matrix_rate("float32"),
        float32_flops_per_s=single,
        memory_bytes_per_s=1 / (prices["memory"] or 1 / base.memory_bytes_per_s),
    )
