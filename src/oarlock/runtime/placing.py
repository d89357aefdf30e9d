"""Moves arrays between the host and a mesh, which may span several processes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding
from jax.typing import ArrayLike

from oarlock._base.types import HostArray, PyTree
from oarlock._compat import is_traced


def automatic(mesh: Mesh | None) -> Mesh:
    """The same devices with every axis left to the compiler. None is all devices in a row."""
    if mesh is None:
        return Mesh(jax.devices(), "replica")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def local_positions(mesh: Mesh) -> list[int]:
    """Where this process's devices are in the flattened mesh."""
    process = jax.process_index()
    return [i for i, device in enumerate(mesh.devices.flat) if device.process_index == process]


def from_local(tree: PyTree, sharding: Sharding | None) -> PyTree:
    """Make global arrays from this process's share of each. Of a replicated one, that is all.

    Unlike `jax.device_put`, this runs no collective to check that the processes agree, so it is
    safe on any thread. A sharding of None is the default device.
    """
    if sharding is None:
        return jax.device_put(tree)
    if any(map(is_traced, jax.tree.leaves(tree))):
        # The placing becomes part of the program, whose devices may be there only to compile for.
        return jax.device_put(tree, sharding)
    is_one_process = sharding.is_fully_addressable

    def place(leaf: ArrayLike) -> jax.Array:
        if is_one_process and type(leaf) is np.ndarray:
            # For a batch's many small arrays, this takes half of `device_put`'s time.
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
        if is_one_process or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

    return jax.tree.map(place, tree)


def to_host(array: jax.Array) -> HostArray:
    """All of an array, in every process. All must call this together."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        assert isinstance(array.sharding, NamedSharding)
        array = jax.jit(lambda x: x, out_shardings=array.sharding.update(spec=jax.P()))(array)
    return np.asarray(array)


def by_task(devices: Sequence[jax.Device] | None) -> list[list[jax.Device]]:
    """The devices of each process, which TensorFlow calls a task. None is all devices.

    Raises:
        ValueError: The processes have different numbers of devices.
    """
    by_process: dict[int, list[jax.Device]] = {}
    for device in jax.devices() if devices is None else devices:
        by_process.setdefault(device.process_index, []).append(device)
    tasks = [by_process[process] for process in sorted(by_process)]
    counts = [len(task) for task in tasks]
    if len(set(counts)) != 1:
        raise ValueError(f"Every host needs the same number of devices, but they have {counts}.")
    return tasks
