"""Describes the devices that a job is really running on, without timing anything.

All processes of a job must choose the same plan, which measured rates would not guarantee.
"""

import contextlib
import dataclasses

import jax

from oarlock._compat import first_device
from oarlock.cost import host
from oarlock.cost.devices import Hardware, nominal, per_device
from oarlock.embedding._mesh import TableMesh

#: The budget of a device whose memory is not known.
UNLIMITED_BYTES = 10**18


def nominal_device(mesh: TableMesh | None) -> Hardware:
    """Returns the nominal rates of one device of a mesh, or of the default device."""
    devices = [first_device()] if mesh is None else list(mesh.mesh.devices.flat)
    processes = len({device.process_index for device in devices})
    whole = nominal(devices[0].platform, devices[0].device_kind, processes)
    return dataclasses.replace(per_device(whole, len(devices) // processes), is_shared=False)


def device_memory_bytes(mesh: TableMesh | None) -> int:
    """Returns the memory of each of this process's devices, or `UNLIMITED_BYTES` if unknown."""
    devices = [first_device()] if mesh is None else mesh.mesh.local_devices
    if not devices:
        return UNLIMITED_BYTES
    if devices[0].platform == "cpu":
        return min(host.memory_bytes(with_swap=True) // len(devices), UNLIMITED_BYTES)
    # A device that is only described, for compiling, has no figures.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        stats = devices[0].memory_stats()
        if stats is not None and stats.get("bytes_limit"):
            return stats["bytes_limit"]
    return UNLIMITED_BYTES
