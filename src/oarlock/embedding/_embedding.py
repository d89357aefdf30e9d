"""The user's handle on a set of tables."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._checks import check_choice, check_integer, suggest
from oarlock.embedding import _batches, _portable
from oarlock.embedding import kernels as _kernels
from oarlock.embedding._bags import integers, invalid_ids
from oarlock.embedding._nest import Nest
from oarlock.embedding._prepare import Ids, prepare
from oarlock.embedding._specs import Table, Unset
from oarlock.embedding._stack import distinct_tables, stack_tables
from oarlock.embedding._state import State, advance_clock, step_seed
from oarlock.optim._base import next_step

_lookup_stack = jax.jit(_kernels.lookup, static_argnums=(0, 1))
_update_stack = jax.jit(_kernels.update, static_argnums=(0, 1))


class Embedding:
    """Looks features up in their tables, and updates the rows that a batch touched.

    It holds no arrays: `init` makes the state, and the other methods take it.

    Args:
        features: A dict, or any pytree, of `Feature`. Ids, vectors and gradients mirror it.
        mesh: None for the default device, or a mesh of one device.
        kernels: On a CPU, "native" (C++), "xla", or "auto" for native where it is installed.
            Other devices always use XLA.
    """

    def __init__(
        self,
        features: Any,
        mesh: jax.sharding.Mesh | None = None,
        *,
        kernels: Literal["auto", "native", "xla"] = "auto",
    ) -> None:
        self._nest = Nest(features)
        self._features = dict(sorted(self._nest.features.items()))
        if not self._features:
            raise ValueError("An Embedding needs at least one Feature.")
        check_choice("kernels", kernels, ("auto", "native", "xla"))
        available, reason = ("xla", "") if kernels == "xla" else _kernels.describe("cpu")
        native = available == "native"
        if kernels == "native" and not native:
            raise ValueError(f'kernels="native" is unavailable: {reason}.')
        if mesh is not None and mesh.size != 1:
            raise ValueError(f"Tables run on one device, but the mesh has {mesh.size}.")
        self._device = None if mesh is None else mesh.devices.item()
        self._tables = {table.name: table for table in distinct_tables(self._features)}
        self._stacks = stack_tables(self._tables.values(), native)
        # Ids are rows of a stack, so they mean nothing to an Embedding that stacks differently.
        layout = [
            (s.dim, s.kind.dtype.name, list(s.slots), s.kind.has_l2, s.first_rows, s.rows)
            for s in self._stacks
        ]
        self._layout = _digest(layout)
        self._ids_layout = _digest((layout, [(k, f.table.name) for k, f in self._features.items()]))

    def init(
        self,
        key: Array,
        *,
        weights: Mapping[str, Any] | None = None,
        slots: Mapping[str, Mapping[str, Any]] | None = None,
        step: int = 0,
    ) -> State:
        """A new state. `weights` and `slots`, by table name, replace the first rows' values."""
        weights, slots = weights or {}, slots or {}
        for name in (*weights, *slots):
            self._table(name)
        step = check_integer("step", np.asarray(step)[()], 0)
        for stack in self._stacks:
            _portable.check_given(stack, weights, slots)
        with jax.default_device(self._device) if self._device else contextlib.nullcontext():
            state = State(
                self._layout,
                [_portable.build(stack, key, weights, slots) for stack in self._stacks],
                [jnp.zeros(2, jnp.float32) if s.kind.has_l2 else None for s in self._stacks],
                [jnp.zeros((), jnp.int32) for _ in self._stacks],
                jnp.asarray(step, jnp.int32),
                jax.random.bits(key, (), jnp.uint32),
            )
        return jax.device_put(state, self._device)

    def prepare(self, inputs: Any) -> Ids:
        """Check a batch on the host, pad it, and move it to the device.

        Each feature takes an integer array of any shape, or `Bags`. A feature that is left out,
        or None, is not looked up.
        """
        flat = self._nest.flatten("The ids", inputs)
        ids = prepare(self._stacks, self._features, flat, self._ids_layout)
        return jax.device_put(ids, self._device)

    def lookup(self, state: State, ids: Ids) -> Any:
        """The float32 vectors of each feature in `ids`. An empty bag gives zeros."""
        self._check_state(state)
        self._check_ids(ids)
        if leading := _batches.leading_shape(ids):
            raise ValueError(
                f"lookup takes one batch, but these ids stack {leading} of them. Use lax.scan."
            )
        vectors = {}
        for index, (stack, members) in enumerate(zip(self._stacks, ids._members, strict=True)):
            if not members:
                continue
            segments = _batches.segments(stack, self._features, members)
            with jax.named_scope(f"lookup_{stack.tables[0].name}"):
                arrays, fence = _lookup_stack(
                    stack.kind,
                    segments,
                    state.storages[index],
                    state.context(index),
                    ids._entries[index],
                )
            state.note_read(index, fence)
            for (name, shape), array in zip(members, arrays, strict=True):
                vectors[name] = array.reshape(*shape, stack.dim)
        return self._nest.build(vectors)

    def update(self, state: State, ids: Ids | Sequence[Ids], grads: Any) -> State:
        """One optimizer step on the rows in `ids`, given the gradient of their vectors.

        It runs in place inside a `jax.jit` that donates `state`, and copies the tables otherwise.
        Micro-batches, as two lists or stacked along a new first axis, add up to a single step.
        """
        self._check_state(state)
        for table in self._tables.values():
            if table.optimizer is Unset.UNSET:
                raise ValueError(
                    f"Table {table.name!r} has no optimizer. Give it one, such as "
                    "optimizer=oarlock.optim.Adagrad(0.05), or freeze it with optimizer=None."
                )
        parts = self._micro_batches(ids, grads)
        storages, clocks = list(state.storages), list(state.clocks)
        for index, stack in enumerate(self._stacks):
            optimizer, clock = stack.kind.optimizer, clocks[index]
            if optimizer is None:
                continue
            gather = functools.partial(_batches.with_gradients, stack, self._features)
            batch = _batches.join([b for part, flat in parts for b in gather(part, index, flat)])
            if batch.segments or optimizer._moves_idle_rows:
                context = state.context(index)
                context = context._replace(seed=step_seed(state.seed, state.step, index))
                with jax.named_scope(f"update_{stack.tables[0].name}"):
                    storages[index] = _update_stack(
                        stack.kind, batch.segments, storages[index], context, *batch[1:]
                    )
            if clock is not None:
                h = optimizer._at(state.step)
                clocks[index] = advance_clock(clock, h.l2 * h.learning_rate)
        step = next_step(state.step)
        return State(self._layout, storages, clocks, list(state.fences), step, state.seed)

    def weights(self, state: State, table: str, ids: Any = None) -> Array:
        """A copy of a table's [rows, dim] values in its dtype, or of the rows in `ids`."""
        index, selection, shape = self._select(state, table, ids)
        kind, storage = self._stacks[index].kind, state.storages[index]
        values = _portable.read_weights(kind, storage, state.clocks[index], *selection)
        return values.reshape(*shape, values.shape[1])

    def slots(self, state: State, table: str, ids: Any = None) -> dict[str, Array]:
        """A copy of a table's optimizer state by slot name, for all rows or those in `ids`."""
        index, selection, shape = self._select(state, table, ids)
        values = _portable.read_slots(state.storages[index], *selection)
        return {name: x.reshape((*shape, *x.shape[1:])) for name, x in values.items()}

    def _select(self, state: State, name: str, ids: Any) -> tuple[int, Any, tuple[int, ...]]:
        self._check_state(state)
        table = self._table(name)
        index = next(i for i, stack in enumerate(self._stacks) if name in stack.first_rows)
        first = self._stacks[index].first_rows[name]
        if ids is None:
            return index, (first, table.rows, None), (table.rows,)
        ids = integers("ids", ids)
        if (invalid := invalid_ids("ids", ids, name, table.rows, "zero")) is not None:
            raise ValueError(
                f"Table {name!r} has {table.rows} rows, so it has no id {ids[invalid].flat[0]}."
            )
        return index, (first, 0, ids.astype(np.int32).ravel()), ids.shape

    def _micro_batches(self, ids: Any, grads: Any) -> list[tuple[Ids, dict[str, Any]]]:
        if not isinstance(ids, list | tuple):
            ids, grads = [ids], [grads]
        elif not isinstance(grads, list | tuple) or len(grads) != len(ids):
            raise ValueError(f"{len(ids)} micro-batches of ids need a list of as many gradients.")
        parts = []
        for part, grad in zip(ids, grads, strict=True):
            self._check_ids(part)
            flat = self._nest.flatten("The gradients", grad)
            prepared = {name for members in part._members for name, _ in members}
            if extra := [k for k, g in flat.items() if g is not None and k not in prepared]:
                raise ValueError(f"Feature {extra[0]!r} has a gradient but is not in the ids.")
            parts.append((part, flat))
        return parts

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            raise ValueError(f"There is no table {name!r}. {suggest(name, self._tables)}")
        return self._tables[name]

    def _check_state(self, state: object) -> None:
        if not isinstance(state, State):
            raise TypeError(f"state must come from Embedding.init, got {type(state).__name__}.")
        if state.layout != self._layout:
            raise ValueError(
                "This state belongs to an Embedding with other tables or optimizers. Move it with "
                "init(key, weights=, slots=, step=)."
            )

    def _check_ids(self, ids: object) -> None:
        if not isinstance(ids, Ids):
            raise TypeError(f"ids must come from Embedding.prepare, got {type(ids).__name__}.")
        if ids._layout != self._ids_layout:
            raise ValueError(
                "These ids were prepared by an Embedding with other features or tables."
            )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
