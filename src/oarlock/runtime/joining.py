"""Joins this process to a job of several."""

import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock._base.checks import check_integer
from oarlock._compat import bind_cpu_collectives, coordinator_address
from oarlock.runtime.messages import gather
from oarlock.runtime.placing import automatic, from_local

#: A scheduler may start this process before the coordinator's has a name. JAX waits as long.
_NAME_WAIT_S = 300
_NAME_RETRY_S = 2


def initialize(
    coordinator: str | None = None,
    rank: int | None = None,
    processes: int | None = None,
    *,
    detect_cluster: bool = False,
    local_device_ids: list[int] | None = None,
) -> None:
    """Connect to the job's other processes, before any other use of JAX.

    Under `oarlock launch` this has been done, and a call without arguments does nothing.

    Args:
        coordinator: The HOST:PORT at which process 0 listens. Nothing is authenticated.
        rank: This process's number, from 0.
        processes: How many the job has.
        detect_cluster: Let JAX find the other three under Slurm, Open MPI, Kubernetes or Cloud
            TPU. Only then does it look at the environment, or ask a cloud's metadata server.
        local_device_ids: The machine's GPUs that this process takes. None is all, or under Slurm
            the one of its local rank.

    Raises:
        ValueError: Only some of the first three are given, the coordinator cannot be reached, or
            no cluster is detected.
    """
    given = [value is not None for value in (coordinator, rank, processes)]
    if not detect_cluster and not any(given):
        return
    if not detect_cluster and not all(given):
        raise ValueError("Give all three of the coordinator, the rank and the number of processes.")
    if processes is not None and rank is not None:
        check_integer("rank", rank, 0, check_integer("processes", processes, 1) - 1)
    if coordinator is not None:
        # This waits for the name, and gives a clearer error for a bad address than JAX would.
        _address_towards(coordinator)
    # JAX's own service would swallow SIGTERM unless every loop polled it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            rank,
            local_device_ids,
            cluster_detection_method=None if detect_cluster else "deactivate",
            coordinator_bind_address=coordinator,
        )
    except ValueError as error:
        raise ValueError(
            f"JAX found no cluster ({error}) Give the coordinator, the rank and the number of "
            "processes. Under Kubernetes, JAX needs the package `kubernetes`."
        ) from None
    bind_cpu_collectives(_address_towards(coordinator_address()))
    connect(automatic(None))


def connect(mesh: Mesh) -> None:
    """Run a first collective along each axis while all processes are known to be here.

    Gloo gives up on a new group of devices whose members arrive over 30 s apart, as they may
    after compiling a step.
    """
    if mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu":
        _connect(automatic(mesh))


@functools.cache
def _connect(mesh: Mesh) -> None:
    def sums(x: jax.Array) -> list[jax.Array]:
        results = [lax.psum(x, mesh.axis_names)]
        for axis in mesh.axis_names:
            other_axes = tuple(name for name in mesh.axis_names if name != axis)
            results += [lax.psum(x, axis), lax.psum(x, other_axes)]
        return results

    zero = from_local(np.zeros(1, np.float32), NamedSharding(mesh, P()))
    program = jax.shard_map(sums, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    compiled = jax.jit(program).lower(zero).compile()
    gather(None)
    with _without_standard_output():
        jax.block_until_ready(compiled(zero))


@contextlib.contextmanager
def _without_standard_output() -> Iterator[None]:
    """Gloo announces each new group there, which would spoil a program's own output."""
    sys.stdout.flush()
    with open(os.dup(1), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)


def _address_towards(coordinator: str) -> str:
    """The address of the interface that leads to the coordinator. No packet is sent."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"The coordinator must be HOST:PORT, got {coordinator!r}.")
    try:
        _wait_for_name(host.strip("[]"))
        family, kind, _, _, address = socket.getaddrinfo(
            host.strip("[]"), port, 0, socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ValueError(f"Cannot reach the coordinator {coordinator}: {error.strerror}.") from None


def _wait_for_name(host: str) -> None:
    """Return once the name resolves, or when the time is up."""
    for attempt in range(_NAME_WAIT_S // _NAME_RETRY_S):
        with contextlib.suppress(socket.gaierror):
            socket.getaddrinfo(host, None)
            return
        if attempt == 0:
            print(f"Waiting up to {_NAME_WAIT_S} s for the name {host!r}.", file=sys.stderr)
        time.sleep(_NAME_RETRY_S)
