"""All that a run must keep: arrays on the devices, and its progress on the host."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from oarlock._base.batches import check_fits_jax
from oarlock._base.checks import matching
from oarlock._base.trees import by_name
from oarlock.embedding import Embedding, stored
from oarlock.runtime.messages import gather
from oarlock.runtime.placing import from_local
from oarlock.storage.regions import Sharded

_POSITION = "epoch", "batch", "waited", "iterator_states"
_MOST_DATA = 1000


class TrainState(NamedTuple):
    #: The arrays among the user's parameters.
    params: Any
    optimizer: Any
    step: Any
    key: Any
    tables: Any = None


@dataclass
class Progress:
    step: int = 0
    #: Whole epochs so far, and batches since.
    epoch: int = 0
    batch: int = 0
    #: What batches are padded to. A step's last bits depend on it.
    batch_size: int = 0
    validation_is_due: bool = False
    #: The best validation record, and the number of validations since.
    best: dict[str, Any] | None = None
    waited: int = 0
    #: What the data is known by, and by process the states of its iterators, if they have any.
    data: str | None = None
    iterator_states: list[Any] = field(default_factory=list)
    #: For the data of earlier calls, the fields that `_POSITION` names.
    other_data: dict[str, dict[str, Any]] = field(default_factory=dict)
    is_within_a_call: bool = False

    def turn_to(self, data: str) -> None:
        """Takes up the position in that data, and keeps the present one for later."""
        if data == self.data:
            return
        others = self.other_data | {self.data or "": {k: getattr(self, k) for k in _POSITION}}
        position = others.pop(data, None) or vars(Progress())
        for name in _POSITION:
            setattr(self, name, position[name])
        self.data, self.other_data = data, dict(list(others.items())[-_MOST_DATA:])


def trained_mask(params: Any, untrained: str | None) -> Any:
    """For each array, whether the optimizer gets it."""
    named = by_name({"params": params})
    left_out = set() if untrained is None else matching("untrained pattern", untrained, named)
    flags = [eqx.is_inexact_array(leaf) and name not in left_out for name, leaf in named.items()]
    return jax.tree.unflatten(jax.tree.structure(params), flags)


def dense_state(
    params: Any, mask: Any, optimizer: Any, key: Array, replicated: NamedSharding
) -> TrainState:
    """A state without tables, in arrays of its own, since the first step consumes them."""
    params = on_mesh(params, replicated)
    moments = optimizer.init(eqx.filter(params, mask))
    return TrainState(params, *on_mesh((moments, np.int32(0), key), replicated))


def on_mesh(tree: Any, replicated: NamedSharding) -> Any:
    """A copy. Arrays that are sharded over the mesh stay so, and others are replicated."""

    def place(leaf: Any) -> Array:
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
            if sharding.mesh.shape != replicated.mesh.shape:
                raise ValueError(
                    f"A parameter is on the mesh {dict(sharding.mesh.shape)}, but the trainer's "
                    f"is {dict(replicated.mesh.shape)}. Pass mesh=."
                )
            return jnp.copy(jax.device_put(leaf, replicated.update(spec=sharding.spec)))
        check_fits_jax("A parameter", values := np.array(leaf))
        return from_local(values, replicated)

    return jax.tree.map(lambda leaf: _through_key_data(place, leaf), tree)


def raw(leaf: Any) -> Any:
    """A random key's bits, and any other array as it is."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def cooked(values: Any, like: Any) -> Any:
    """The reverse of `raw`."""
    return jax.random.wrap_key_data(values, dtype=like.dtype) if _is_key(like) else values


class Layout:
    """Where a state's arrays are, and what a checkpoint calls them."""

    def __init__(
        self, dense: TrainState, embedding: Embedding | None, replicated: NamedSharding
    ) -> None:
        plain = [Sharded.plain(name, raw(x), raw(x).sharding) for name, x in by_name(dense).items()]
        tables = embedding and stored.describe(embedding, replicated)
        self.leaves: list[Sharded] = plain + jax.tree.leaves(tables)
        self.shardings = jax.tree.map(lambda x: x.sharding, dense._replace(tables=tables))
        self._types = jax.tree.leaves(jax.eval_shape(lambda: dense)) + jax.tree.leaves(tables)
        self.never_finite = {
            name
            for name, x in by_name(dense).items()
            if eqx.is_inexact_array(x) and not _is_finite(x)
        }

    def build(self, arrays: Iterable[Array]) -> TrainState:
        leaves = map(cooked, arrays, self._types)
        return jax.tree.unflatten(jax.tree.structure(self.shardings), leaves)


class HostCopy:
    """This process's shards of some arrays, which outlive the steps that consume the arrays."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._types = jax.eval_shape(lambda: leaves)
        self._arrays = [
            (x.shape, x.sharding, [(np.array(s.data), s.device) for s in x.addressable_shards])
            for x in map(raw, leaves)
        ]

    def on_devices(self) -> Any:
        arrays = [
            jax.make_array_from_single_device_arrays(
                shape, sharding, [jax.device_put(*shard) for shard in shards]
            )
            for shape, sharding, shards in self._arrays
        ]
        return jax.tree.unflatten(self._structure, map(cooked, arrays, self._types))


def first_not_finite(dense: TrainState, exempt: Collection[str]) -> str | None:
    """The name of such an array, in any process. All processes call this together."""
    arrays = {name: x for name, x in by_name(dense).items() if name not in exempt}
    names = (name for name, x in arrays.items() if eqx.is_inexact_array(x) and not _is_finite(x))
    return next(filter(None, gather(next(names, None))), None)


def _is_finite(array: Array) -> bool:
    return all(np.isfinite(s.data).all() for s in array.addressable_shards if s.replica_id == 0)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _through_key_data(function: Callable[[Any], Array], leaf: Any) -> Array:
    return cooked(function(raw(leaf)), leaf)
