"""A summary of the hardware that a job runs on, as `oarlock devices` shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import jax

from oarlock.runtime.placing import by_task


class _EmbeddingHardware(NamedTuple):
    feature: Literal["unsupported", "v1", "v2"]
    devices_per_chip: int


_NO_EMBEDDING_HARDWARE = _EmbeddingHardware("unsupported", 0)
#: By `device_kind`.
_EMBEDDING_HARDWARE = {
    "TPU v2": _EmbeddingHardware("v1", 0),
    "TPU v3": _EmbeddingHardware("v1", 0),
    "TPU v4": _EmbeddingHardware("v1", 0),
    "TPU v5": _EmbeddingHardware("v2", 4),
    "TPU v5p": _EmbeddingHardware("v2", 4),
    "TPU v6 lite": _EmbeddingHardware("v2", 2),
    "TPU v6e": _EmbeddingHardware("v2", 2),
}


@dataclass(frozen=True)
class System:
    """The hardware that a job runs on. Here a core is a JAX device, and a host is a process.

    Attributes:
        platform: JAX's name for the kind of backend, such as "cpu", "gpu" or "tpu".
        kind: The devices' model, such as "TPU v4".
        num_cores: The number of devices in all.
        num_hosts: The number of processes.
        num_cores_per_host: The number of devices that each process has.
        memory_bytes: The memory of one device, or None where it shares the host's.
        embedding_feature: The chips' hardware for embeddings, as TensorFlow names it: "v1" on TPUs
            up to v4, "v2" on those with SparseCores, and otherwise "unsupported".
        num_embedding_devices_per_chip: How many SparseCores a chip has.

    Example:
        >>> import jax
        >>> import oarlock as ol
        >>> system = ol.parallel.System.from_devices(jax.devices("cpu")[:2])
        >>> system.platform, system.num_cores, system.num_hosts
        ('cpu', 2, 1)
    """

    platform: str
    kind: str
    num_cores: int
    num_hosts: int
    num_cores_per_host: int
    memory_bytes: int | None
    embedding_feature: Literal["unsupported", "v1", "v2"]
    num_embedding_devices_per_chip: int

    @classmethod
    def from_devices(cls, devices: Sequence[jax.Device] | None = None) -> Self:
        """Describes live devices, which are taken to be all of one kind.

        Args:
            devices: JAX devices, or None for all of `jax.devices()`.

        Returns:
            The description.

        Raises:
            ValueError: If the processes have different numbers of these devices.
        """
        hosts = by_task(devices)
        first = hosts[0][0]
        embedding = _EMBEDDING_HARDWARE.get(first.device_kind, _NO_EMBEDDING_HARDWARE)
        return cls(
            platform=first.platform,
            kind=first.device_kind,
            num_cores=len(hosts) * len(hosts[0]),
            num_hosts=len(hosts),
            num_cores_per_host=len(hosts[0]),
            memory_bytes=_memory_bytes([device for host in hosts for device in host]),
            embedding_feature=embedding.feature,
            num_embedding_devices_per_chip=embedding.devices_per_chip,
        )


def _memory_bytes(devices: Sequence[jax.Device]) -> int | None:
    """Returns the memory of the first local device, since only such a device can be asked."""
    for device in devices:
        if device in jax.local_devices():
            statistics = device.memory_stats()
            return None if statistics is None else statistics.get("bytes_limit")
    return None
