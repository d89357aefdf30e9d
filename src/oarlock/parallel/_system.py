"""What hardware a job has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax

from oarlock.runtime.placing import by_task

#: A chip's embedding engine and how many it has, by `device_kind`. Later chips have SparseCores.
_EMBEDDING_ENGINES: dict[str, tuple[Literal["v1", "v2"], int]] = {
    "TPU v2": ("v1", 0),
    "TPU v3": ("v1", 0),
    "TPU v4": ("v1", 0),
    "TPU v5": ("v2", 4),
    "TPU v5p": ("v2", 4),
    "TPU v6 lite": ("v2", 2),
    "TPU v6e": ("v2", 2),
}


@dataclass(frozen=True)
class System:
    """A host is a process here, as a task is in `Topology`."""

    platform: str
    kind: str
    num_cores: int
    num_hosts: int
    num_cores_per_host: int
    #: Of one device, or None where it shares the host's memory.
    memory_bytes: int | None
    embedding_feature: Literal["unsupported", "v1", "v2"]
    num_embedding_devices_per_chip: int

    @classmethod
    def from_devices(cls, devices: Sequence[Any] | None = None) -> "System":
        """Of JAX's devices, or some."""
        tasks = by_task(devices)
        first = tasks[0][0]
        local = [d for task in tasks for d in task if d in jax.local_devices()]
        statistics = (local[0].memory_stats() if local else None) or {}
        return cls(
            first.platform,
            first.device_kind,
            len(tasks) * len(tasks[0]),
            len(tasks),
            len(tasks[0]),
            statistics.get("bytes_limit"),
            *_EMBEDDING_ENGINES.get(first.device_kind, ("unsupported", 0)),
        )
