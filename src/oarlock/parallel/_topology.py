"""The physical layout of a system's devices, in the terms of TensorFlow's TPU topology.

Here a "mesh" is the hardware's grid of (x, y, z, core) positions, and not a `jax.sharding.Mesh`. A
"task" is a process, and a device's "ordinal" is its number within its task.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock._base.protos import messages
from oarlock.runtime.placing import by_task


class Topology:
    """Says where each device lies in the hardware's grid of (x, y, z, core) positions.

    A task is one host's process, and all tasks have the same number of devices. Some positions of
    the grid may have no device.

    Args:
        mesh_shape: The grid's four sizes.
        device_coordinates: Integers of shape [tasks, devices of a task, 4]: each device's position.

    Attributes:
        mesh_shape: As given, in a tuple.
        device_coordinates: As given, in a read-only array.

    Raises:
        ValueError: If an argument has the wrong shape, a device lies outside the grid, or two lie
            at one position.

    Example:
        >>> import oarlock as ol
        >>> topology = ol.parallel.Topology([2, 2, 1, 1], [[[0, 0, 0, 0]], [[1, 1, 0, 0]]])
        >>> topology.locate([1, 1, 0, 0])
        (1, 0)
        >>> topology.missing_devices.tolist()
        [[0, 1, 0, 0], [1, 0, 0, 0]]
    """

    def __init__(self, mesh_shape: ArrayLike, device_coordinates: ArrayLike) -> None:
        self.mesh_shape = check_sizes("mesh_shape", mesh_shape)
        self.device_coordinates = check_coordinates("device_coordinates", device_coordinates)
        self._devices_by_position: dict[tuple[int, ...], tuple[int, int]] = {}
        for task, ordinal in np.ndindex(self.device_coordinates.shape[:2]):
            position = tuple(self.device_coordinates[task, ordinal].tolist())
            if not all(0 <= x < size for x, size in zip(position, self.mesh_shape, strict=True)):
                raise ValueError(f"The device at {position} is outside the mesh {self.mesh_shape}.")
            if position in self._devices_by_position:
                raise ValueError(f"Two devices are at {position}.")
            self._devices_by_position[position] = task, ordinal

    @classmethod
    def from_devices(cls, devices: Sequence[jax.Device] | None = None) -> Self:
        """Describes live devices.

        Only TPUs have coordinates. For other devices, x is the number within the task, and y is the
        task.

        Args:
            devices: JAX devices, or None for all of `jax.devices()`.

        Returns:
            The topology of the smallest grid from the origin that holds them.

        Raises:
            ValueError: If the tasks have different numbers of these devices.
        """
        positions = []
        for task, task_devices in enumerate(by_task(devices)):
            positions.append(
                [_position(d, task, ordinal) for ordinal, d in enumerate(task_devices)]
            )
        return cls(np.max(positions, axis=(0, 1)) + 1, positions)

    @classmethod
    def from_proto(cls, data: bytes) -> Self:
        """Reads a topology that TensorFlow has serialized.

        Args:
            data: A serialized `TopologyProto`.

        Returns:
            The topology.

        Raises:
            ValueError: If the bytes are no such message, or describe no valid topology.
        """
        from google.protobuf.message import DecodeError

        try:
            message = _message_class().FromString(data)
        except DecodeError:
            raise ValueError("These bytes are no serialized TopologyProto.") from None
        tasks = message.num_tasks
        devices = message.num_tpu_devices_per_task
        numbers = np.array(message.device_coordinates, int)
        if min(tasks, devices) < 1 or len(numbers) != tasks * devices * 4:
            raise ValueError(
                f"The topology has {tasks} tasks of {devices} devices, but {len(numbers)} "
                "coordinate numbers. It needs four for each device."
            )
        return cls(list(message.mesh_shape), numbers.reshape(tasks, devices, 4))

    def to_proto(self) -> bytes:
        """Returns the topology as a serialized `TopologyProto`, which TensorFlow can read."""
        tasks, devices, _ = self.device_coordinates.shape
        message = _message_class()(
            mesh_shape=self.mesh_shape,
            num_tasks=tasks,
            num_tpu_devices_per_task=devices,
            device_coordinates=self.device_coordinates.ravel().tolist(),
        )
        return message.SerializeToString()

    @property
    def missing_devices(self) -> NDArray[np.int32]:
        """The positions in the grid that have no device, of shape [positions, 4]."""
        is_missing = np.ones(self.mesh_shape, bool)
        is_missing[tuple(self.device_coordinates.reshape(-1, 4).T)] = False
        return np.argwhere(is_missing).astype(np.int32)

    def locate(self, position: ArrayLike) -> tuple[int, int]:
        """Finds the device at a position.

        Args:
            position: Its (x, y, z, core).

        Returns:
            The device's task, and its number within that task.

        Raises:
            ValueError: If there is no device there.
        """
        key = tuple(np.asarray(position).tolist())
        if key not in self._devices_by_position:
            raise ValueError(f"There is no device at {key} in the mesh {self.mesh_shape}.")
        return self._devices_by_position[key]


def check_sizes(what: str, value: ArrayLike) -> tuple[int, ...]:
    """Returns sizes along (x, y, z, core) as a tuple. `what` names them in the error."""
    sizes = np.asarray(value)
    if sizes.shape != (4,) or sizes.dtype.kind not in "iu" or sizes.min() < 1:
        raise ValueError(f"{what} must be four positive integers (x, y, z, core), got {value!r}.")
    return tuple(sizes.tolist())


def check_coordinates(what: str, value: ArrayLike) -> NDArray[np.int64]:
    """Returns a read-only copy of a matrix of positions. `what` names it in the error."""
    array = np.array(value)
    if array.ndim != 3 or array.shape[2] != 4 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(
            f"{what} must be integers of shape [m, n, 4], got {array.dtype} of {array.shape}."
        )
    array = array.astype(np.int64)
    array.flags.writeable = False
    return array


def _position(device: jax.Device, task: int, ordinal: int) -> tuple[int, ...]:
    if device.platform == "tpu":
        return (*device.coords, device.core_on_chip)
    return ordinal, task, 0, 0


@functools.cache
def _message_class() -> Any:
    fields = """mesh_shape 1 int32*, num_tasks 2 int32, num_tpu_devices_per_task 3 int32,
        device_coordinates 4 int32*"""
    return messages({"TopologyProto": fields}).TopologyProto
