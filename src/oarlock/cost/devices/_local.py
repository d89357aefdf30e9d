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
from oarlock.cost._hardware import Hardware, matrix_rate
from oarlock.cost.devices._catalogue import nominal

#: The version of a saved calibration. Raise it when the resources or the probes change.
_VERSION = 1
#: Calibration is repeated once this much more of the cores is free than when it was saved.
_QUIETER_SHARE = 0.2


@functools.cache
def local_hardware() -> Hardware:
    """The first local device, with its true memory and with calibrated prices."""
    device = first_device()
    memory_stats = device.memory_stats() or {}
    uncalibrated = dataclasses.replace(
        nominal(device.platform, device.device_kind),
        name="local",
        # A CPU device reports no limit.
        memory_bytes=memory_stats.get("bytes_limit") or host.memory_bytes(),
    )
    # A file that is missing or damaged only means calibrating again.
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(_cache_file().read_text())
        if not _is_much_quieter(saved["free_share"]):
            return _with_prices(uncalibrated, saved["unit_seconds"])
    return _with_prices(uncalibrated, _calibrate_and_save(uncalibrated))


def _is_much_quieter(saved_free_share: float) -> bool:
    """Whether the machine was busy when prices were saved, and is clearly less so now."""
    needed = saved_free_share + _QUIETER_SHARE
    # Measuring the share takes time, so it is skipped when it could not be enough.
    return needed <= 1 and host.free_share() >= needed


def _calibrate_and_save(uncalibrated: Hardware) -> dict[str, float]:
    # This imports SciPy's optimizers, which are slow to load and seldom needed.
    from oarlock.cost.devices._calibration import calibrate

    free_share_before = host.free_share()
    prices = calibrate(uncalibrated)
    free_share = min(free_share_before, host.free_share())
    saved = {"version": _VERSION, "free_share": free_share, "unit_seconds": prices}
    # Where the folder cannot be written, the next process calibrates again.
    with contextlib.suppress(OSError):
        _cache_file().parent.mkdir(parents=True, exist_ok=True)
        with replacing(_cache_file()) as partial:
            partial.write_text(json.dumps(saved, indent=1))
    return prices


def _cache_file() -> Path:
    """Machines may share a home folder, so the name depends on all that the prices depend on."""
    machine = (
        platform.node(),
        host.cores(),
        first_device().device_kind,
        jax.__version__,
        os.environ.get("XLA_FLAGS", ""),
    )
    digest = hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
    return cache.folder() / f"local-v{_VERSION}-{digest}.json"


def _with_prices(uncalibrated: Hardware, prices: dict[str, float]) -> Hardware:
    """The device with these prices, and with the peak rates that they imply for a roofline."""
    # This checks the prices, which may come from a file, before anything is divided by them.
    priced = dataclasses.replace(uncalibrated, unit_seconds=prices)
    nominal_rate = matrix_rate(priced, "float32")
    float32_rate = 1 / prices["matmul"] if prices["matmul"] else nominal_rate
    bandwidth = 1 / prices["memory"] if prices["memory"] else priced.memory_bytes_per_s
    return dataclasses.replace(
        priced,
        flops_per_s=float32_rate * priced.flops_per_s / nominal_rate,
        float32_flops_per_s=float32_rate,
        memory_bytes_per_s=bandwidth,
    )
