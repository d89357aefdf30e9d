"""Runs one function on each replica, in TensorFlow's vocabulary, on top of `jax.shard_map`.

A mesh's first axis counts the replicas. Any further axes are a replica's own cores, between which
the compiler shares that replica's work.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oarlock._base.checks import check_divides
from oarlock._base.types import PyTree
from oarlock.runtime.joining import connect
from oarlock.runtime.placing import automatic, from_local, local_positions

_Result = TypeVar("_Result")


def shard(
    function: Callable[..., _Result],
    mesh: Mesh | None = None,
    *,
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
) -> Callable[..., _Result]:
    """Splits a function's arguments between replicas, runs it on each, and joins the results.

    Args:
        function: A function of pytrees of arrays. It sees one replica's part of each.
        mesh: Its first axis counts the replicas. None makes a replica of every device.
        in_axes: The axis along which to split an argument, or None to give every replica the whole.
            As for `jax.vmap`, it may be a tuple with an entry for each argument, or any prefix of
            their pytrees.
        out_axes: The axis along which to concatenate a result, or None for replica 0's value. It
            may be any prefix of the result's pytree. Scalars are stacked into a vector.

    Returns:
        A compiled function of the whole arrays. It raises a ValueError if an axis is absent or does
        not divide between the replicas, or if it is called inside another such function.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> import oarlock as ol
        >>> mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "replica")
        >>> sums = ol.parallel.shard(lambda x, scale: scale * x.sum(), mesh, in_axes=(0, None))
        >>> sums(np.array([1, 2, 3, 4]), 10).tolist()
        [30, 70]
    """
    mesh = automatic(mesh)
    replica_axis = mesh.axis_names[0]
    # Callbacks need every axis to be manual. An axis of size 1 leaves the compiler no choice, so
    # making it manual costs nothing.
    manual_axes = {replica_axis, *(axis for axis, size in mesh.shape.items() if size == 1)}

    def on_replica(*args: PyTree) -> PyTree:
        return _with_replica_axis(function(*args))

    @jax.jit
    @functools.wraps(function)
    def sharded(*args: PyTree) -> PyTree:
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError("Replicated computations cannot nest. Use a mesh with more axes.")
        stacked = jax.shard_map(
            on_replica,
            mesh=mesh,
            in_specs=_input_specs(args, in_axes, mesh),
            out_specs=PartitionSpec(replica_axis),
            axis_names=manual_axes,
            check_vma=False,
        )(*args)
        results = map(_join, jax.tree.leaves(stacked), _axis_by_leaf("out_axes", out_axes, stacked))
        return jax.tree.unflatten(jax.tree.structure(stacked), results)

    connect(mesh)
    return sharded


def batch_parallel(
    function: Callable[..., _Result], mesh: Mesh | None = None
) -> Callable[..., _Result]:
    """Splits a batch between replicas. This is `shard` along the first axis of every array.

    Args:
        function: A function of pytrees of arrays. It sees one replica's rows of each.
        mesh: Its first axis counts the replicas. None makes a replica of every device.

    Returns:
        A compiled function of the whole batch, whose size must divide between the replicas.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> import oarlock as ol
        >>> mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "replica")
        >>> ol.parallel.batch_parallel(lambda x: x - x.min(), mesh)(np.array([1, 2, 7, 9])).tolist()
        [0, 1, 0, 2]
    """
    return shard(function, mesh)


def replicate(
    function: Callable[..., _Result], mesh: Mesh | None = None
) -> Callable[[Sequence[Sequence[PyTree]]], list[_Result]]:
    """Runs a function on each replica, with separate arguments for each.

    Args:
        function: A function of pytrees of arrays.
        mesh: Its first axis counts the replicas. None makes a replica of every device.

    Returns:
        A function that takes a list with a list of arguments for each replica, and returns a list
        with each replica's result. In a job of several processes, each process passes and gets only
        those of its own replicas. It compiles once for each signature. It raises a ValueError if
        the replicas' arguments differ in structure, shape or dtype; `pad` evens out shapes.

    Example:
        >>> import jax
        >>> import oarlock as ol
        >>> mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "replica")
        >>> share = ol.parallel.replicate(lambda x: x / ol.parallel.cross_replica_sum(x), mesh)
        >>> [float(result) for result in share([[1.0], [3.0]])]
        [0.25, 0.75]
    """
    mesh = automatic(mesh)
    by_replica = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    cores_per_replica = mesh.size // mesh.devices.shape[0]
    local_replicas = sorted({position // cores_per_replica for position in local_positions(mesh)})

    # The replicas' arguments are stacked, so that each replica gets a first axis of size 1.
    def on_replica(*args: PyTree) -> PyTree:
        return _with_replica_axis(function(*jax.tree.map(lambda x: x[0], args)))

    compiled = jax.jit(shard(on_replica, mesh), out_shardings=by_replica)

    def replicated(inputs: Sequence[Sequence[PyTree]]) -> list[_Result]:
        _check_inputs(inputs, len(local_replicas))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(tuple, inputs))
        results = compiled(*from_local(stacked, by_replica))
        return [
            jax.tree.map(functools.partial(_part_of_replica, replica), results)
            for replica in local_replicas
        ]

    return replicated


def rewrite(function: Callable[..., _Result], mesh: Mesh | None = None) -> Callable[..., _Result]:
    """Compiles a function for a single replica, as TensorFlow's `tpu.rewrite` does.

    Args:
        function: A function of pytrees of arrays. It may use `cross_replica_sum`.
        mesh: The function runs on this mesh's first replica. With None it runs on the first local
            device.

    Returns:
        A compiled function with the same arguments and results.

    Example:
        >>> import oarlock as ol
        >>> float(ol.parallel.rewrite(lambda x: ol.parallel.cross_replica_sum(x) + 1)(2.0))
        3.0
    """
    if mesh is None:
        mesh = Mesh(jax.local_devices()[:1], "replica")
    first_replica = Mesh(mesh.devices[:1], mesh.axis_names)
    return shard(function, first_replica, in_axes=None, out_axes=None)


def spread(
    function: Callable[..., _Result], params: PyTree, devices: Sequence[jax.Device] | None = None
) -> Callable[..., _Result]:
    """Spreads separate calls over devices in turn, as a server does with its requests.

    Args:
        function: It is compiled, and called as `function(params, *args)`.
        params: A pytree of arrays, of which every device keeps a copy.
        devices: The devices to use, or None for all local ones.

    Returns:
        A function of `*args`, each call of which runs on the next device. Several threads may call
        it at once.

    Raises:
        ValueError: If `devices` is empty.

    Example:
        >>> import jax
        >>> import oarlock as ol
        >>> serve = ol.parallel.spread(lambda w, x: w * x, 2.0, jax.devices("cpu")[:2])
        >>> [serve(x).device.id for x in (1.0, 2.0, 3.0)]
        [0, 1, 0]
    """
    if devices is None:
        devices = jax.local_devices()
    if not devices:
        raise ValueError("spread needs at least one device.")
    copies = [(device, jax.device_put(params, device)) for device in devices]
    compiled = jax.jit(function)
    # Advancing an `itertools.count` is atomic, so threads need no lock.
    call_numbers = itertools.count()

    @functools.wraps(function)
    def on_next_device(*args: PyTree) -> _Result:
        device, device_params = copies[next(call_numbers) % len(copies)]
        with jax.default_device(device):
            return compiled(device_params, *jax.device_put(args, device))

    return on_next_device


def _with_replica_axis(tree: PyTree) -> PyTree:
    """Gives each leaf a first axis of size 1, along which shard_map stacks the replicas."""
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def _input_specs(args: tuple[PyTree, ...], in_axes: PyTree, mesh: Mesh) -> PyTree:
    """Returns a PartitionSpec for each leaf of `args`, having checked that it can be split so."""
    replica_axis = mesh.axis_names[0]
    axes = _axis_by_leaf("in_axes", in_axes, args)
    specs = []
    for (path, leaf), axis in zip(jax.tree.leaves_with_path(args), axes, strict=True):
        if axis is None:
            specs.append(PartitionSpec())
            continue
        what = f"Argument {jax.tree_util.keystr(path)}"
        shape = jnp.shape(leaf)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{what} has shape {shape}, so no axis {axis}. None broadcasts it.")
        check_divides(f"{what}: axis {axis}", shape[axis], mesh.shape[replica_axis], ", or pad it")
        leading_axes = [None] * (axis % len(shape))
        specs.append(PartitionSpec(*leading_axes, replica_axis))
    return jax.tree.unflatten(jax.tree.structure(args), specs)


def _axis_by_leaf(what: str, axes: PyTree, tree: PyTree) -> list[int | None]:
    """Expands `axes`, which is a prefix of `tree`, to one entry for each leaf of `tree`."""
    structure: Any  # jaxlib does not publish this type.
    entries, structure = jax.tree.flatten(axes, is_leaf=lambda axis: axis is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError:
        raise ValueError(
            f"{what} is {axes}, which does not fit {jax.tree.structure(tree)}."
        ) from None
    expanded = []
    for axis, subtree in zip(entries, subtrees, strict=True):
        expanded += [axis] * len(jax.tree.leaves(subtree))
    return expanded


def _join(stacked: Array, axis: int | None) -> Array:
    """Concatenates along `axis` the replicas' results, which come stacked along a first axis."""
    if axis is None:
        return stacked[0]
    if stacked.ndim == 1:
        return stacked
    axis = np.lib.array_utils.normalize_axis_index(axis, stacked.ndim - 1, "out_axes")
    return lax.collapse(jnp.moveaxis(stacked, 0, axis), axis, axis + 2)


def _part_of_replica(replica: int, stacked: Array) -> Array:
    """Returns a local replica's row of a result, on that replica's device."""
    # With a single replica the shard is the whole array, and its slice has no start.
    shards = stacked.addressable_shards
    return next(shard.data[0] for shard in shards if (shard.index[0].start or 0) == replica)


def _check_inputs(inputs: object, num_replicas: int) -> None:
    """Checks that there is a list of arguments for each replica, and that their types agree."""
    if not isinstance(inputs, list | tuple) or not all(isinstance(x, list | tuple) for x in inputs):
        raise TypeError("inputs must be a list with a list of arguments for each replica.")
    if len(inputs) != num_replicas:
        raise ValueError(f"There are {num_replicas} replicas here, but inputs for {len(inputs)}.")
    signatures = [jax.tree.map(lambda x: jax.typeof(x).str_short(), list(args)) for args in inputs]
    for replica, signature in enumerate(signatures):
        if signature != signatures[0]:
            raise ValueError(
                f"Replica {replica} has the arguments {signature}, but replica 0 has "
                f"{signatures[0]}. They must agree; `pad` evens out shapes."
            )
