"""Gives each replica of a computation a block of cores, as TensorFlow does."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from oarlock._base.checks import check_choice, check_integer
from oarlock.parallel._ring import ring
from oarlock.parallel._topology import Topology, coordinates, four_sizes
from oarlock.runtime.placing import by_task

#: The axes in the order in which replica numbers advance: core, x, y, z.
_FASTEST_FIRST = (3, 0, 1, 2)


class DeviceAssignment:
    """`core_assignment` is [replica, logical core, 4]: each one's position in `topology`."""

    def __init__(self, topology: Topology, core_assignment: Any) -> None:
        self.topology = topology
        self.core_assignment = coordinates("core_assignment", core_assignment)
        for position in self.core_assignment.reshape(-1, 4):
            topology.locate(position)

    @classmethod
    def build(
        cls,
        topology: Topology,
        computation_shape: Any = None,
        computation_stride: Any = None,
        num_replicas: int = 1,
        order: Literal["auto", "ring", "mesh"] = "auto",
    ) -> "DeviceAssignment":
        """Lay replicas out in a near-cubic grid.

        Args:
            computation_shape: The (x, y, z, core) block of one replica. None is one core.
            computation_stride: The distance between its cores; strided replicas interleave.
            order: "ring" makes neighbouring replicas neighbours in the hardware, and needs whole
                chips, no stride and a full mesh. "auto" takes it where it can, and else "mesh".
        """
        shape, stride = (
            np.array(four_sizes(name, (1, 1, 1, 1) if value is None else value))
            for name, value in [
                ("computation_shape", computation_shape),
                ("computation_stride", computation_stride),
            ]
        )
        replicas = check_integer("num_replicas", num_replicas, 1)
        check_choice("order", order, ("auto", "ring", "mesh"))
        mesh = np.array(topology.mesh_shape)
        capacity = mesh // (shape * stride) * stride
        described = f"shape {shape.tolist()} and stride {stride.tolist()}"
        most = int(capacity.prod())
        has_holes = len(topology.missing_devices) > 0
        if has_holes:
            most = min(most, topology.device_coordinates[..., 0].size // int(shape.prod()))
        if replicas > most:
            raise ValueError(
                f"The mesh {mesh.tolist()} has room for {most} replicas of {described}, "
                f"not {replicas}."
            )
        if has_holes:
            if (stride > 1).any():
                raise ValueError(f"A mesh with missing devices takes no stride; got {described}.")
            in_task_order = topology.device_coordinates.reshape(-1, 4)
            return cls(topology, in_task_order[: replicas * shape.prod()].reshape(replicas, -1, 4))

        grid = _near_cube(capacity, replicas)
        can_ring = shape[3] == mesh[3] and (stride == 1).all() and replicas == most
        if order == "ring" and not can_ring:
            raise ValueError(
                f"Ring order needs whole chips of {mesh[3]} cores, no stride, and all {most} "
                f"replicas that fit; got {replicas} of {described}."
            )
        if can_ring and order != "mesh":
            return cls(topology, _ring_order(grid, shape))
        return cls(topology, _mesh_order(grid, shape, stride, replicas))

    def lookup_replicas(self, task: int, logical_core: int) -> list[int]:
        """The replicas whose given logical core is on a task."""
        last_core = self.core_assignment.shape[1] - 1
        positions = self.core_assignment[
            :, check_integer("logical_core", logical_core, 0, last_core)
        ]
        replicas = [i for i, at in enumerate(positions) if self.topology.locate(at)[0] == task]
        if not replicas:
            raise ValueError(f"No replica has its logical core {logical_core} on task {task}.")
        return replicas

    def mesh(
        self,
        axis_names: tuple[str, str] = ("replica", "core"),
        devices: Sequence[Any] | None = None,
    ) -> Mesh:
        """A [replica, logical core] mesh of `devices`, or of JAX's, matched by task and ordinal."""
        tasks = by_task(devices)
        present, needed = (len(tasks), len(tasks[0])), self.topology.device_coordinates.shape[:2]
        if present != needed:
            raise ValueError(
                "The topology has {} hosts of {} devices, but there are {} of {}.".format(
                    *needed, *present
                )
            )
        places = [self.topology.locate(at) for at in self.core_assignment.reshape(-1, 4)]
        if len(set(places)) < len(places):
            raise ValueError("The assignment uses a core twice, which a mesh cannot.")
        chosen = np.array([tasks[task][ordinal] for task, ordinal in places])
        return Mesh(chosen.reshape(self.core_assignment.shape[:2]), axis_names)


def _near_cube(capacity: NDArray[Any], replicas: int) -> NDArray[Any]:
    grid = np.ones(4, int)
    for done, axis in enumerate(sorted(_FASTEST_FIRST, key=lambda axis: capacity[axis])):
        grid[axis] = min(capacity[axis], math.ceil(replicas ** (1 / (4 - done))))
        replicas = math.ceil(replicas / grid[axis])
    return grid


def _mesh_order(
    grid: NDArray[Any], shape: NDArray[Any], stride: NDArray[Any], replicas: int
) -> NDArray[Any]:
    axes = list(_FASTEST_FIRST)
    places = np.empty((replicas, 4), int)
    places[:, axes] = np.stack(np.unravel_index(np.arange(replicas), grid[axes], order="F"), 1)
    origins = places // stride * (shape * stride) + places % stride
    return origins[:, None] + stride * np.array(list(np.ndindex(*shape)))


def _ring_order(grid: NDArray[Any], shape: NDArray[Any]) -> NDArray[Any]:
    chips = ring(grid[:3].tolist())[:, None] * shape[:3] + ring(shape[:3].tolist())
    return np.array([[(*c, core) for c in block for core in range(shape[3])] for block in chips])
