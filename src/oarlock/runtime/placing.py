"""Moves host arrays onto a mesh, without the collective by which `jax.device_put` checks them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding


def automatic(mesh: Mesh | None) -> Mesh:
    """The same devices with every axis left to the compiler. None is all devices in a row."""
    if mesh is None:
        return Mesh(jax.devices(), "replica")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def local_positions(mesh: Mesh) -> list[int]:
    """Where this process's devices are in the flattened mesh."""
    own = jax.process_index()
    return [i for i, device in enumerate(mesh.devices.flat) if device.process_index == own]


def from_local(tree: Any, sharding: Sharding | None) -> Any:
    """Global arrays from this process's share of each; of a replicated one, that is the whole."""
    if sharding is None:
        return jax.device_put(tree)
    is_whole = sharding.is_fully_addressable

    def place(leaf: Any) -> jax.Array:
        if is_whole and type(leaf) is np.ndarray:
            # For a batch's many small arrays, this takes half of `device_put`'s time.
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
        is_traced = isinstance(leaf, jax.core.Tracer)
        if is_whole or is_traced or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

    return jax.tree.map(place, tree)


def to_host(array: jax.Array) -> Any:
    """All of an array, in every process. All must call this together."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        assert isinstance(array.sharding, NamedSharding)
        array = jax.jit(lambda x: x, out_shardings=array.sharding.update(spec=jax.P()))(array)
    return np.asarray(array)


def by_task(devices: Sequence[Any] | None) -> list[list[Any]]:
    hosts: dict[int, list[Any]] = {}
    for device in jax.devices() if devices is None else devices:
        hosts.setdefault(device.process_index, []).append(device)
    tasks = [task for _, task in sorted(hosts.items())]
    if len({len(task) for task in tasks}) != 1:
        counts = [len(task) for task in tasks]
        raise ValueError(f"Every host needs the same number of devices, but they have {counts}.")
    return tasks
