"""Where a job runs: from the command's flags to the arguments with which each process joins it."""

import os
import socket
from dataclasses import dataclass
from typing import TypedDict

from oarlock._base.checks import check_integer

#: Where Slurm and Open MPI put a task's number within its machine.
_LOCAL_RANK_VARIABLES = ("SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


class Joining(TypedDict, total=False):
    """The arguments of `oarlock.parallel.initialize`. A job of one process has none."""

    coordinator: str | None
    rank: int | None
    processes: int | None
    detect_cluster: bool
    local_device_ids: list[int] | None


@dataclass(frozen=True)
class Layout:
    """The command's flags for where a job runs, and for how it is watched.

    Attributes:
        processes: In the whole job.
        devices: For each process.
        coordinator: The HOST:PORT of process 0, for a job across hosts.
        rank: This host's process, for a job across hosts.
        detect_cluster: Whether JAX finds the last two and `processes` from a scheduler.
        restarts: How often a job on one machine starts again after a fault.
        stall_limit_s: How long a job may go without progress.
    """

    processes: int | None = None
    devices: int | None = None
    coordinator: str | None = None
    rank: int | None = None
    detect_cluster: bool = False
    restarts: int = 3
    stall_limit_s: float = 600

    def __post_init__(self) -> None:
        for flag, value in (("--processes", self.processes), ("--devices", self.devices)):
            if value is not None:
                check_integer(flag, value, 1, 4096)
        if not self.stall_limit_s > 0:
            raise ValueError(f"--stall-limit must be above 0 seconds, got {self.stall_limit_s}.")
        check_integer("--restarts", self.restarts, 0)

    @property
    def spans_hosts(self) -> bool:
        """Whether this command starts one process of a job, and others start the rest."""
        return self.detect_cluster or self.coordinator is not None or self.rank is not None

    def local_processes(self) -> list[Joining]:
        """How each process that this command starts joins the job."""
        if self.spans_hosts:
            return [
                Joining(
                    coordinator=self.coordinator,
                    rank=self.rank,
                    processes=self.processes,
                    detect_cluster=self.detect_cluster,
                    local_device_ids=self._gpus_of_this_task(),
                )
            ]
        if self.processes is None or self.processes == 1:
            return [Joining()]
        coordinator = f"127.0.0.1:{_free_port()}"
        return [
            Joining(
                coordinator=coordinator,
                rank=rank,
                processes=self.processes,
                local_device_ids=_gpus_of(rank, self.devices or 1),
            )
            for rank in range(self.processes)
        ]

    def _gpus_of_this_task(self) -> list[int] | None:
        if self.devices is None:
            return None
        # A scheduler that binds GPUs to tasks shows each task only its own, numbered from 0.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        is_bound = visible is not None and len(visible.split(",")) == self.devices
        if is_bound or not self.detect_cluster:
            return _gpus_of(0, self.devices)
        ranks = (os.environ[name] for name in _LOCAL_RANK_VARIABLES if name in os.environ)
        return _gpus_of(int(next(ranks, "0")), self.devices)


def _gpus_of(local_rank: int, count: int) -> list[int]:
    return list(range(local_rank * count, (local_rank + 1) * count))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
