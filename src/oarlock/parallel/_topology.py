"""The physical layout of a system's devices."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._base.protos import messages
from oarlock.runtime.placing import by_task


class Topology:
    """Devices at (x, y, z, core) positions. A task is a host, and all have as many devices.

    Attributes:
        mesh_shape: The four sizes.
        device_coordinates: [task, device of that task, 4].
    """

    def __init__(self, mesh_shape: Any, device_coordinates: Any) -> None:
        self.mesh_shape = four_sizes("mesh_shape", mesh_shape)
        self.device_coordinates = coordinates("device_coordinates", device_coordinates)
        self._places: dict[tuple[int, ...], tuple[int, int]] = {}
        for task, ordinal in np.ndindex(self.device_coordinates.shape[:2]):
            position = tuple(self.device_coordinates[task, ordinal].tolist())
            if not all(0 <= x < size for x, size in zip(position, self.mesh_shape, strict=True)):
                raise ValueError(f"The device at {position} is outside the mesh {self.mesh_shape}.")
            if self._places.setdefault(position, (task, ordinal)) != (task, ordinal):
                raise ValueError(f"Two devices are at {position}.")

    @classmethod
    def from_devices(cls, devices: Sequence[Any] | None = None) -> "Topology":
        """Of JAX's devices, or some. Without coordinates, x is the device and y is the host."""
        tasks = by_task(devices)
        positions = np.array(
            [
                [
                    (*d.coords, d.core_on_chip) if d.platform == "tpu" else (x, y, 0, 0)
                    for x, d in enumerate(task)
                ]
                for y, task in enumerate(tasks)
            ]
        )
        return cls(positions.max((0, 1)) + 1, positions)

    @classmethod
    def from_proto(cls, data: bytes) -> "Topology":
        """From TensorFlow's serialized `TopologyProto`."""
        from google.protobuf.message import DecodeError

        try:
            message = _message_type().FromString(data)
        except DecodeError:
            raise ValueError("These bytes are no serialized TopologyProto.") from None
        tasks, devices = message.num_tasks, message.num_tpu_devices_per_task
        flat = np.array(message.device_coordinates, int)
        if min(tasks, devices) < 1 or len(flat) != tasks * devices * 4:
            raise ValueError(
                f"The topology has {tasks} tasks of {devices} devices, but {len(flat)} "
                "coordinate numbers. It needs four for each device."
            )
        return cls(list(message.mesh_shape), flat.reshape(tasks, devices, 4))

    def to_proto(self) -> bytes:
        tasks, devices, _ = self.device_coordinates.shape
        return _message_type()(
            mesh_shape=self.mesh_shape,
            num_tasks=tasks,
            num_tpu_devices_per_task=devices,
            device_coordinates=self.device_coordinates.ravel().tolist(),
        ).SerializeToString()

    @property
    def missing_devices(self) -> NDArray[np.int32]:
        """[holes, 4]: the positions in the mesh that have no device."""
        holes = np.ones(self.mesh_shape, bool)
        holes[tuple(self.device_coordinates.reshape(-1, 4).T)] = False
        return np.argwhere(holes).astype(np.int32)

    def locate(self, position: Any) -> tuple[int, int]:
        """The task of the device at a position, and its ordinal within that task."""
        position = tuple(np.asarray(position).tolist())
        if position not in self._places:
            raise ValueError(f"There is no device at {position} in the mesh {self.mesh_shape}.")
        return self._places[position]


def four_sizes(what: str, value: Any) -> tuple[int, ...]:
    sizes = np.asarray(value)
    if sizes.shape != (4,) or sizes.dtype.kind not in "iu" or sizes.min() < 1:
        raise ValueError(f"{what} must be four positive integers (x, y, z, core), got {value!r}.")
    return tuple(sizes.tolist())


def coordinates(what: str, value: Any) -> NDArray[np.int64]:
    array = np.array(value)
    if array.ndim != 3 or array.shape[2] != 4 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(
            f"{what} must be integers of shape [m, n, 4], got {array.dtype} of {array.shape}."
        )
    array = array.astype(np.int64)
    array.flags.writeable = False
    return array


@functools.cache
def _message_type() -> Any:
    fields = """mesh_shape 1 int32*, num_tasks 2 int32, num_tpu_devices_per_task 3 int32,
        device_coordinates 4 int32*"""
    return messages({"TopologyProto": fields}).TopologyProto
