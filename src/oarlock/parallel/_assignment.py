"""Gives each replica of a computation a block of cores, exactly as TensorFlow does.

All shapes and positions here have the four axes (x, y, z, core) of the hardware's grid.
"""

import math
from collections.abc import Sequence
from typing import Literal, Self, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, NDArray

from oarlock._base.checks import check_choice, check_integer
from oarlock.parallel._ring import ring
from oarlock.parallel._topology import Topology, check_coordinates, check_sizes
from oarlock.runtime.placing import by_task

_Integers: TypeAlias = NDArray[np.int64]

_CORE_AXIS = 3
#: The axes in the order in which replica numbers advance along them: core, x, y, z.
_FASTEST_FIRST = (3, 0, 1, 2)


class DeviceAssignment:
    """Says on which physical core each logical core of each replica runs.

    `DeviceAssignment.build` chooses an assignment, and `mesh` turns one into a JAX mesh.

    Args:
        topology: The system's devices.
        core_assignment: Integers of shape [replicas, logical cores, 4]: the (x, y, z, core)
            position of each logical core in `topology`.

    Attributes:
        topology: As given.
        core_assignment: As given, in a read-only array.

    Raises:
        ValueError: If `core_assignment` has the wrong shape, or a position that has no device.

    Example:
        >>> import jax
        >>> import oarlock as ol
        >>> devices = jax.devices("cpu")[:4]
        >>> topology = ol.parallel.Topology.from_devices(devices)
        >>> assignment = ol.parallel.DeviceAssignment.build(topology, [2, 1, 1, 1], num_replicas=2)
        >>> assignment.mesh(devices=devices).device_ids.tolist()
        [[0, 1], [2, 3]]
    """

    def __init__(self, topology: Topology, core_assignment: ArrayLike) -> None:
        self.topology = topology
        self.core_assignment = check_coordinates("core_assignment", core_assignment)
        for position in self.core_assignment.reshape(-1, 4):
            topology.locate(position)  # This raises an error if no device is there.

    @classmethod
    def build(
        cls,
        topology: Topology,
        computation_shape: ArrayLike | None = None,
        computation_stride: ArrayLike | None = None,
        num_replicas: int = 1,
        order: Literal["auto", "ring", "mesh"] = "auto",
    ) -> Self:
        """Lays replicas out in a grid that is as near to a cube as the topology allows.

        If the topology has missing devices, each replica simply takes the next ones in task order.

        Args:
            topology: The system's devices.
            computation_shape: The (x, y, z, core) sizes of one replica's block. None is one core.
            computation_stride: The distance between a replica's cores along each axis. With a
                stride above 1, replicas interleave. None is 1 along every axis.
            num_replicas: How many replicas to place.
            order: "ring" makes consecutive replicas neighbours in the hardware. It needs whole
                chips, no stride, and as many replicas as fit. "mesh" counts replicas off along the
                axes. "auto" is "ring" where that is possible, and otherwise "mesh".

        Returns:
            The assignment.

        Raises:
            ValueError: If the replicas do not fit, if "ring" is not possible, or if a topology with
                missing devices is given a stride.
        """
        shape = _sizes_or_ones("computation_shape", computation_shape)
        stride = _sizes_or_ones("computation_stride", computation_stride)
        num_replicas = check_integer("num_replicas", num_replicas, 1)
        check_choice("order", order, ("auto", "ring", "mesh"))
        description = f"shape {shape.tolist()} and stride {stride.tolist()}"
        is_strided = (stride > 1).any()

        mesh_shape = np.array(topology.mesh_shape)
        # Along an axis, `stride` interleaved replicas fill a span of `shape * stride` cores.
        capacity = mesh_shape // (shape * stride) * stride
        max_replicas = int(capacity.prod())
        positions = topology.device_coordinates.reshape(-1, 4)
        cores_per_replica = int(shape.prod())
        has_missing_devices = len(topology.missing_devices) > 0
        if has_missing_devices:
            max_replicas = min(max_replicas, len(positions) // cores_per_replica)
        if num_replicas > max_replicas:
            raise ValueError(
                f"The mesh {mesh_shape.tolist()} has room for {max_replicas} replicas of "
                f"{description}, not {num_replicas}."
            )

        if has_missing_devices:
            if is_strided:
                raise ValueError(f"A mesh with missing devices takes no stride; got {description}.")
            taken = positions[: num_replicas * cores_per_replica]
            return cls(topology, taken.reshape(num_replicas, cores_per_replica, 4))

        grid = _near_cube(capacity, num_replicas)
        cores_per_chip = mesh_shape[_CORE_AXIS]
        has_whole_chips = shape[_CORE_AXIS] == cores_per_chip
        can_ring = has_whole_chips and not is_strided and num_replicas == max_replicas
        if order == "ring" and not can_ring:
            raise ValueError(
                f"Ring order needs whole chips of {cores_per_chip} cores, no stride, and all "
                f"{max_replicas} replicas that fit; got {num_replicas} of {description}."
            )
        if can_ring and order != "mesh":
            return cls(topology, _ring_order(grid, shape))
        return cls(topology, _mesh_order(grid, shape, stride, num_replicas))

    def lookup_replicas(self, task: int, logical_core: int) -> list[int]:
        """Finds the replicas that have a given logical core on a given task.

        Args:
            task: The task's number, from 0.
            logical_core: The core's number within a replica, from 0.

        Returns:
            The replicas' numbers, in rising order.

        Raises:
            ValueError: If there are none, or a replica has no such logical core.
        """
        last_core = self.core_assignment.shape[1] - 1
        core = check_integer("logical_core", logical_core, 0, last_core)
        tasks = [self.topology.locate(position)[0] for position in self.core_assignment[:, core]]
        replicas = [replica for replica, its_task in enumerate(tasks) if its_task == task]
        if not replicas:
            raise ValueError(f"No replica has its logical core {logical_core} on task {task}.")
        return replicas

    def mesh(
        self,
        axis_names: tuple[str, str] = ("replica", "core"),
        devices: Sequence[jax.Device] | None = None,
    ) -> Mesh:
        """Arranges live devices as the assignment says.

        Args:
            axis_names: The names of the axis of replicas and of the axis of logical cores.
            devices: The devices that the topology describes, or None for all of `jax.devices()`.
                They are matched to it by their task and their order within it.

        Returns:
            A mesh of shape [replicas, logical cores].

        Raises:
            ValueError: If the devices do not match the topology, or a core is assigned twice.
        """
        tasks = by_task(devices)
        num_tasks, devices_per_task, _ = self.topology.device_coordinates.shape
        if (len(tasks), len(tasks[0])) != (num_tasks, devices_per_task):
            raise ValueError(
                f"The topology has {num_tasks} hosts of {devices_per_task} devices, but there are "
                f"{len(tasks)} of {len(tasks[0])}."
            )
        located = list(map(self.topology.locate, self.core_assignment.reshape(-1, 4)))
        if len(set(located)) < len(located):
            raise ValueError("The assignment uses a core twice, which a mesh cannot.")
        chosen = np.array([tasks[task][ordinal] for task, ordinal in located])
        return Mesh(chosen.reshape(self.core_assignment.shape[:2]), axis_names)


def _sizes_or_ones(what: str, value: ArrayLike | None) -> _Integers:
    return np.array((1, 1, 1, 1) if value is None else check_sizes(what, value))


def _near_cube(capacity: _Integers, num_replicas: int) -> _Integers:
    """Returns how many replicas to place along each axis, in a grid that holds them all.

    The axes are filled from the tightest to the roomiest, and each takes an equal share of what
    remains, as far as its capacity allows.
    """
    grid = np.ones(4, np.int64)
    remaining = num_replicas
    for num_filled, axis in enumerate(sorted(_FASTEST_FIRST, key=lambda axis: capacity[axis])):
        equal_share = math.ceil(remaining ** (1 / (4 - num_filled)))
        grid[axis] = min(capacity[axis], equal_share)
        remaining = math.ceil(remaining / grid[axis])
    return grid


def _mesh_order(
    grid: _Integers, shape: _Integers, stride: _Integers, num_replicas: int
) -> _Integers:
    """Counts replicas off along the grid's axes. The result is [replicas, logical cores, 4]."""
    axes = list(_FASTEST_FIRST)
    cells = np.empty((num_replicas, 4), np.int64)
    cells[:, axes] = np.stack(np.unravel_index(np.arange(num_replicas), grid[axes], order="F"), 1)
    # Each group of `stride` replicas shares a span, in which they start one core apart.
    origins = cells // stride * (shape * stride) + cells % stride
    offsets = stride * np.array(list(np.ndindex(*shape)))
    return origins[:, None] + offsets


def _ring_order(grid: _Integers, shape: _Integers) -> _Integers:
    """Makes a ring of the replicas, and of each one's chips. The result is as `_mesh_order`'s."""
    origins = ring(grid[:3].tolist()) * shape[:3]
    offsets = ring(shape[:3].tolist())
    cores = range(shape[_CORE_AXIS])
    replicas = []
    for origin in origins:
        replicas.append([(*chip, core) for chip in origin + offsets for core in cores])
    return np.array(replicas)
