"""Makes a new state for `Embedding.init`."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from oarlock._base.checks import check_integer
from oarlock._compat import is_traced
from oarlock.embedding._building import (
    GivenRows,
    GivenValues,
    build_storage,
    check_given,
    check_is_dict,
)
from oarlock.embedding._building_keyed import build_keyed_storage, known_keys
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Table
from oarlock.embedding._stack_set import StackSet
from oarlock.embedding._state import State
from oarlock.embedding.keyed import KeyedEngine, KnownKeys
from oarlock.runtime.placing import from_local


def initial_state(
    stacks: StackSet,
    key: Array,
    weights: Mapping[str, GivenRows] | None,
    slots: Mapping[str, Mapping[str, GivenRows]] | None,
    step: int,
    keys: Mapping[str, npt.ArrayLike | KnownKeys] | None,
) -> State:
    """Checks all arguments of `Embedding.init`, and only then allocates each stack's arrays."""
    given = GivenValues.of(weights, slots)
    for name in (*given.weights, *given.slots):
        stacks.table(name)
    step = check_integer("step", np.asarray(step)[()], 0)
    check_is_dict("keys", keys)
    known = {name: known_keys(stacks.table(name), x, step) for name, x in (keys or {}).items()}
    given = given._replace(keys=known)
    for name, table_keys in known.items():
        stacks.preparer.note_kind(f"keys[{name!r}]", name, table_keys.tally.kind)
    for engine in stacks.engines:
        check_given(engine.stack, given)
    seed = jax.random.bits(key, (), jnp.uint32)
    # A traced call allocates nothing, and may be meant for other hardware.
    if not is_traced(seed):
        stacks.check_fits()

    mesh = stacks.mesh
    if mesh is None:
        _warn_if_meant_for_a_mesh(stacks.tables.values())
    with _default_device_in(mesh):
        storages = [
            build_keyed_storage(engine, mesh, seed, given)
            if isinstance(engine, KeyedEngine)
            else build_storage(engine, key, given)
            for engine in stacks.engines
        ]
    if mesh is not None and mesh.num_devices == 1:
        storages = jax.device_put(storages, mesh.replicated)

    configs = [engine.stack.config for engine in stacks.engines]
    clocks = [np.zeros(2, np.float32) if config.has_l2 else None for config in configs]
    fences = [np.zeros((), np.int32) for _ in configs]
    replicated = None if mesh is None else mesh.replicated
    scalars = from_local((clocks, fences, np.int32(step), seed), replicated)
    return State(stacks.state_layout, storages, *scalars)


def _default_device_in(mesh: TableMesh | None) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which new arrays go to the first local device of a mesh, if given."""
    if mesh is None:
        return contextlib.nullcontext()
    return jax.default_device(mesh.mesh.local_devices[0])


def _warn_if_meant_for_a_mesh(tables: Iterable[Table]) -> None:
    split = [table for table in tables if table.sharding in ("rows", "columns")]
    if split and jax.device_count() > 1:
        warnings.warn(
            f"The table {split[0].name!r} has sharding={split[0].sharding!r}, but the Embedding "
            f"has no mesh, so it uses one of the {jax.device_count()} devices. To use all, pass "
            'jax.sharding.Mesh(jax.devices(), "model").',
            stacklevel=4,
        )
