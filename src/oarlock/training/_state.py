"""The arrays of a run: how they are first placed, named in a checkpoint, and copied to the host."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, Sharding

from oarlock._base.batches import check_fits_jax
from oarlock._base.checks import matching
from oarlock._base.trees import by_name
from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import Embedding, averaging, stored
from oarlock.runtime.messages import first_reported
from oarlock.runtime.placing import from_local
from oarlock.storage.regions import Sharded


class Average(NamedTuple):
    """The moving average of a run's trained weights, in at least float32."""

    params: PyTree
    tables: PyTree = None


class TrainState(NamedTuple):
    """All arrays of a run. A checkpoint names them by their paths here."""

    #: The arrays among the user's parameters.
    params: PyTree
    #: The state of the dense optimizer.
    optimizer: PyTree
    step: Array
    #: Each step's random key is this one with the step folded in.
    key: Array
    #: The embedding's state, or None.
    tables: PyTree = None
    #: None without `Averaging`, and in the state that a compiled step gets.
    average: Average | None = None


def trained_mask(params: PyTree, untrained: str | None) -> PyTree:
    """For each array, whether the optimizer gets it: a float whose name lacks the pattern."""
    named = by_name({"params": params})
    left_out = set() if untrained is None else matching("untrained pattern", untrained, named)
    flags = [eqx.is_inexact_array(leaf) and name not in left_out for name, leaf in named.items()]
    return jax.tree.unflatten(jax.tree.structure(params), flags)


def initial_dense_state(
    params: PyTree,
    is_trained: PyTree,
    optimizer: optax.GradientTransformation,
    key: Array,
    replicated: NamedSharding,
) -> TrainState:
    """A state without tables. It has copies of `params`, since the first step consumes it."""
    params = _copied_to_mesh(params, replicated)
    optimizer_state = optimizer.init(eqx.filter(params, is_trained))
    return TrainState(params, *_copied_to_mesh((optimizer_state, np.int32(0), key), replicated))


def unwrap_prng_key(leaf: Array) -> Array:
    """A random key's bits, which can be stored and moved. Any other array stays as it is."""
    return jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf


def wrap_prng_key(values: Array, like: Array) -> Array:
    """The reverse of `unwrap_prng_key(like)`."""
    if not _is_prng_key(like):
        return values
    return jax.random.wrap_key_data(values, dtype=like.dtype)  # type: ignore[arg-type]


class StateLayout:
    """Where a state's arrays lie on the devices, and what a checkpoint calls them.

    Args:
        dense: The initial state without tables.
        embedding: Describes the tables. They are refused here if they cannot fit.
        replicated: The sharding that gives every device a whole array.
        is_saved: Whether the host also needs room for what a save copies.
        is_averaged: For each parameter, whether the run keeps its average. None keeps no average,
            of the tables either.

    Attributes:
        leaves: A description of each array of the whole state, in order.
        shardings: A `TrainState` with each array's sharding in its place.
        never_finite: The names of the arrays, such as masks, that start with an infinity.
    """

    def __init__(
        self,
        dense: TrainState,
        embedding: Embedding | None,
        replicated: NamedSharding,
        is_saved: bool,
        is_averaged: PyTree,
    ) -> None:
        plain = {name: unwrap_prng_key(array) for name, array in by_name(dense).items()}
        average = None
        if is_averaged is not None:
            average = _describe_average(
                eqx.filter(dense.params, is_averaged), embedding, replicated
            )
        tables = None
        if embedding is not None:
            other_bytes = sum(map(_saved_bytes, plain.values()))
            other_bytes += sum(map(_local_bytes, jax.tree.leaves(average)))
            saved_bytes = other_bytes if is_saved else None
            tables = stored.describe(embedding, replicated, saved_dense_bytes=saved_bytes)
        self.leaves = [Sharded.plain(name, array, array.sharding) for name, array in plain.items()]
        self.leaves += jax.tree.leaves((tables, average))
        whole = dense._replace(tables=tables, average=average)
        self.shardings = jax.tree.map(lambda leaf: leaf.sharding, whole)
        self.never_finite = {name for name, array in plain.items() if not _is_finite(array)}
        self.never_finite |= {f"average/{name}" for name in self.never_finite}
        self._types = jax.tree.leaves((jax.eval_shape(lambda: dense), tables, average))
        self._average = average

    def initial_average(self) -> Average | None:
        """Zeros, which the first update replaces, or None if the run keeps no average."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self._average)

    def build(self, arrays: Iterable[Array]) -> TrainState:
        """The state that has these arrays from a checkpoint, in the order of `leaves`."""
        leaves = map(wrap_prng_key, arrays, self._types)
        return jax.tree.unflatten(jax.tree.structure(self.shardings), leaves)


class _HostShards(NamedTuple):
    shape: tuple[int, ...]
    sharding: Sharding
    by_device: dict[jax.Device, HostArray]


class HostCopy:
    """This process's shards of some arrays, which outlive the steps that consume the arrays."""

    def __init__(self, tree: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._types = jax.eval_shape(lambda: leaves)
        self._arrays = []
        for array in map(unwrap_prng_key, leaves):
            by_device = {shard.device: np.array(shard.data) for shard in array.addressable_shards}
            self._arrays.append(_HostShards(array.shape, array.sharding, by_device))

    def on_devices(self) -> PyTree:
        """The arrays as they were, with their shardings."""
        arrays = []
        for shape, sharding, by_device in self._arrays:
            shards = [jax.device_put(values, device) for device, values in by_device.items()]
            arrays.append(jax.make_array_from_single_device_arrays(shape, sharding, shards))
        return jax.tree.unflatten(self._structure, map(wrap_prng_key, arrays, self._types))


def first_not_finite(dense: TrainState, exempt: Collection[str]) -> str | None:
    """The name of an array with a NaN or an infinity. All processes call this together."""
    arrays = by_name(dense).items()
    names = (name for name, array in arrays if name not in exempt and not _is_finite(array))
    return first_reported(next(names, None))


def _describe_average(
    trained: PyTree, embedding: Embedding | None, replicated: NamedSharding
) -> Average:
    described = []
    for name, array in by_name({"average": {"params": trained}}).items():
        dtype = array.dtype if array.dtype.itemsize >= 4 else np.dtype(np.float32)
        like = jax.ShapeDtypeStruct(array.shape, dtype)
        described.append(Sharded.plain(name, like, array.sharding))  # type: ignore[arg-type]
    params = jax.tree.unflatten(jax.tree.structure(trained), described)
    return Average(params, embedding and averaging.describe(embedding, replicated))


def _local_bytes(array: Sharded) -> int:
    """The size of the distinct shards that this process has."""
    distinct = set(map(str, array.sharding.addressable_devices_indices_map(array.shape).values()))
    return len(distinct) * math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _copied_to_mesh(tree: PyTree, replicated: NamedSharding) -> PyTree:
    """Arrays that are sharded over the mesh stay so, and others are replicated."""

    def copy(leaf: Array) -> Array:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.size == 1:
            values = np.array(leaf)
            check_fits_jax("A parameter", values)
            return from_local(values, replicated)
        if sharding.mesh.shape != replicated.mesh.shape:
            raise ValueError(
                f"A parameter is on the mesh {dict(sharding.mesh.shape)}, but the trainer's "
                f"is {dict(replicated.mesh.shape)}. Pass mesh=."
            )
        return jnp.copy(jax.device_put(leaf, replicated.update(spec=sharding.spec)))

    return jax.tree.map(lambda leaf: wrap_prng_key(copy(unwrap_prng_key(leaf)), leaf), tree)


def _distinct_shards(array: Array) -> list[Array]:
    """This process's shards, less those that are copies of another."""
    return [shard.data for shard in array.addressable_shards if shard.replica_id == 0]


def _saved_bytes(array: Array) -> int:
    return sum(shard.nbytes for shard in _distinct_shards(array))


def _is_finite(array: Array) -> bool:
    if not eqx.is_inexact_array(array):
        return True
    return all(np.isfinite(shard).all() for shard in _distinct_shards(array))


def _is_prng_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
