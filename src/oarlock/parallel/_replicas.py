"""Runs one function on each replica. A mesh's first axis counts the replicas.

Any further axes are a replica's own cores, which the compiler shares its work between.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock._base.checks import check_divides
from oarlock.runtime.joining import connect
from oarlock.runtime.placing import automatic, from_local, local_positions

Function = Callable[..., Any]


def shard(
    function: Function, mesh: Mesh | None = None, *, in_axes: Any = 0, out_axes: Any = 0
) -> Function:
    """Split the arguments between replicas, run `function` on each, and join the results.

    Args:
        mesh: None is all devices.
        in_axes: The axis to split, or None to give every replica the whole. As for `jax.vmap`,
            it may be a tuple with one for each argument, or any prefix of their pytrees.
        out_axes: The axis to join along, or None for replica 0's value. Scalars are stacked.
    """
    mesh = automatic(mesh)
    name = mesh.axis_names[0]
    replicas = mesh.shape[name]
    # Callbacks need every axis to be manual, so axes without a choice are not left to XLA.
    manual = {name, *(axis for axis, size in mesh.shape.items() if size == 1)}

    def in_spec(path: Any, leaf: Any, axis: int | None) -> P:
        if axis is None:
            return P()
        where, shape = f"Argument {jax.tree_util.keystr(path)}", jnp.shape(leaf)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{where} has shape {shape}, so no axis {axis}. None broadcasts it.")
        check_divides(f"{where}: axis {axis}", shape[axis], replicas, ", or pad it")
        return P(*[None] * (axis % len(shape)), name)

    def join(stacked: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return stacked[0]
        if stacked.ndim == 1:
            return stacked
        axis = np.lib.array_utils.normalize_axis_index(axis, stacked.ndim - 1, "out_axes")
        return lax.collapse(jnp.moveaxis(stacked, 0, axis), axis, axis + 2)

    @jax.jit
    @functools.wraps(function)
    def sharded(*args: Any) -> Any:
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError("Replicated computations cannot nest. Use a mesh with more axes.")
        leaves, tree = jax.tree.flatten_with_path(args)
        axes = _for_each_leaf("in_axes", in_axes, args)
        specs = [in_spec(*leaf, axis) for leaf, axis in zip(leaves, axes, strict=True)]
        stacked = jax.shard_map(
            lambda *own: jax.tree.map(lambda x: jnp.asarray(x)[None], function(*own)),
            mesh=mesh,
            in_specs=jax.tree.unflatten(tree, specs),
            out_specs=P(name),
            axis_names=manual,
            check_vma=False,
        )(*args)
        results, tree = jax.tree.flatten(stacked)
        axes = _for_each_leaf("out_axes", out_axes, stacked)
        return jax.tree.unflatten(tree, map(join, results, axes))

    connect(mesh)
    return sharded


def batch_parallel(function: Function, mesh: Mesh | None = None) -> Function:
    """`shard` along the first axis of every argument and result."""
    return shard(function, mesh)


def replicate(function: Function, mesh: Mesh | None = None) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from each replica's list of arguments to each replica's result.

    It compiles once. In a job of several processes, each passes and gets its own replicas' only.
    """
    mesh = automatic(mesh)
    by_replica = NamedSharding(mesh, P(mesh.axis_names[0]))
    own = sorted({position // mesh.devices[0:1].size for position in local_positions(mesh)})

    def on_replica(*args: Any) -> Any:
        result = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result)

    compiled = jax.jit(shard(on_replica, mesh), out_shardings=by_replica)

    def piece(stacked: jax.Array, replica: int) -> jax.Array:
        shards = stacked.addressable_shards
        return next(s.data[0] for s in shards if (s.index[0].start or 0) == replica)

    def replicated(inputs: Sequence[Any]) -> list[Any]:
        _check_alike(inputs, len(own))
        stacked = jax.tree.map(lambda *x: np.stack(x), *map(tuple, inputs))
        results = compiled(*from_local(stacked, by_replica))
        return [jax.tree.map(functools.partial(piece, replica=r), results) for r in own]

    return replicated


def rewrite(function: Function, mesh: Mesh | None = None) -> Function:
    """`function`, compiled for a single replica: the mesh's first, or the first local device."""
    if mesh is None:
        mesh = Mesh(jax.local_devices()[:1], "replica")
    return shard(function, Mesh(mesh.devices[:1], mesh.axis_names), in_axes=None, out_axes=None)


def spread(function: Function, params: Any, devices: Sequence[Any] | None = None) -> Function:
    """For serving: each call runs `function(params, *args)` on the next local device.

    Every device keeps a copy of `params`. Several threads may call at once.
    """
    devices = jax.local_devices() if devices is None else devices
    if not devices:
        raise ValueError("spread needs at least one device.")
    copies = [(device, jax.device_put(params, device)) for device in devices]
    compiled, turns = jax.jit(function), itertools.count()

    @functools.wraps(function)
    def on_next_device(*args: Any) -> Any:
        device, own = copies[next(turns) % len(copies)]
        with jax.default_device(device):
            return compiled(own, *jax.device_put(args, device))

    return on_next_device


def _for_each_leaf(what: str, axes: Any, tree: Any) -> list[int | None]:
    prefix: Any  # jaxlib does not publish its type
    leaves, prefix = jax.tree.flatten(axes, is_leaf=lambda axis: axis is None)
    try:
        parts = prefix.flatten_up_to(tree)
    except ValueError:
        raise ValueError(
            f"{what} is {axes}, which does not fit {jax.tree.structure(tree)}."
        ) from None
    return [axis for axis, part in zip(leaves, parts, strict=True) for _ in jax.tree.leaves(part)]


def _check_alike(inputs: Any, replicas: int) -> None:
    if not isinstance(inputs, list | tuple) or not all(isinstance(x, list | tuple) for x in inputs):
        raise TypeError("inputs must be a list with a list of arguments for each replica.")
    if len(inputs) != replicas:
        raise ValueError(f"There are {replicas} replicas here, but inputs for {len(inputs)}.")
    types = [jax.tree.map(lambda x: jax.typeof(x).str_short(), list(args)) for args in inputs]
    for replica, own in enumerate(types):
        if own != types[0]:
            raise ValueError(
                f"Replica {replica} has the arguments {own}, but replica 0 has {types[0]}. "
                "They must agree; `pad` evens out shapes."
            )
