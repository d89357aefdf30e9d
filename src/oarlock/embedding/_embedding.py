"""The user's handle on a set of tables."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock import _compat
from oarlock._base.checks import check_choice, check_integer, suggest
from oarlock._base.id_checks import integers, invalid_ids
from oarlock.cost.devices import Hardware, resolve
from oarlock.cost.plans import Plan
from oarlock.cost.traffic import Traffic
from oarlock.embedding import _batches, _portable
from oarlock.embedding._engine import Engine
from oarlock.embedding._specs import Feature, Table, Unset
from oarlock.embedding._stack import distinct_tables, stack_tables
from oarlock.embedding._state import State, advance_clock, step_seed
from oarlock.embedding.kernels import describe
from oarlock.embedding.planner import _planning
from oarlock.embedding.prepare import _prepare
from oarlock.embedding.prepare._flatten import flatten
from oarlock.embedding.prepare._ids import Ids
from oarlock.embedding.prepare._nest import Nest
from oarlock.embedding.sharded import Grid, ShardedEngine
from oarlock.optim._base import next_step
from oarlock.runtime.joining import connect
from oarlock.runtime.placing import from_local


class Embedding:
    """Looks features up in their tables, and updates the rows that a batch touched.

    It holds no arrays: `init` makes the state, and the other methods take it.

    Args:
        features: A dict, or any pytree, of `Feature`. Ids, vectors and gradients mirror it.
        mesh: None for the default device. Otherwise batches are split over all of the mesh's
            devices, and tables as each one's `sharding` says.
        axis: The mesh axis that tables are split along; the other axes hold copies. It may be
            left out if there is only one.
        kernels: On a CPU, "native" (C++), "xla", or "auto" for native where it is installed.
            Other devices always use XLA.
        traffic: What a step will do, for choosing where `sharding` is None, and for refusing at
            once a job that would not fit. Without it, the choice is for 4,096 examples a device
            and ids that follow Zipf's law.
    """

    def __init__(
        self,
        features: Any,
        mesh: jax.sharding.Mesh | None = None,
        *,
        axis: str | None = None,
        kernels: Literal["auto", "native", "xla"] = "auto",
        traffic: Traffic | None = None,
    ) -> None:
        self._nest = Nest(features)
        self._features = dict(sorted(self._nest.features.items()))
        if not self._features:
            raise ValueError("An Embedding needs at least one Feature.")
        check_choice("kernels", kernels, ("auto", "native", "xla"))
        available, reason = ("xla", "") if kernels == "xla" else describe("cpu")
        native = available == "native"
        if kernels == "native" and not native:
            raise ValueError(f'kernels="native" is unavailable: {reason}.')
        self._tables = {table.name: table for table in distinct_tables(self._features)}
        self._grid = None if mesh is None else Grid.over(mesh, axis)
        self._is_native = kernels != "xla"
        if self._grid is not None and self._grid.devices > 1:
            shardings = _planning.choose(self._features, traffic, self._grid)
            self._grid = dataclasses.replace(self._grid, shardings=shardings)
        if traffic is not None:
            _planning.check_fits(self._features, traffic, self._grid)
        self._engines: list[Engine]
        if self._grid is None or self._grid.devices == 1:
            self._engines = [Engine(stack) for stack in stack_tables(self._tables.values(), native)]
        else:
            stacks = stack_tables(self._tables.values(), native, self._grid.strategy)
            self._engines = [ShardedEngine(stack, self._grid) for stack in stacks]
            connect(self._grid.mesh)
        # Ids are rows of a stack, so they mean nothing to an Embedding that stacks differently.
        layout = [engine.layout() for engine in self._engines]
        self._layout = _digest(layout)
        self._ids_layout = _digest((layout, [(k, f.table.name) for k, f in self._features.items()]))

    @property
    def features(self) -> dict[str, Feature]:
        """The features by name. A nested feature's name is its path, joined with "/"."""
        return dict(self._features)

    @property
    def tables(self) -> dict[str, Table]:
        """The tables by name."""
        return dict(self._tables)

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The mesh that it was given, or None for the default device."""
        return None if self._grid is None else self._grid.mesh

    @property
    def shardings(self) -> dict[str, str]:
        """By table name, the sharding that it was given or that the planner chose."""
        chosen = self._grid.shardings if self._grid else {}
        return {name: chosen.get(name, "replicated") for name in self._tables}

    def plan(
        self,
        traffic: Traffic,
        *,
        hardware: Hardware | str | os.PathLike[str] = "local",
        devices: int = 1,
        memory_bytes: float | None = None,
    ) -> Plan:
        """The quickest placement of these tables on any hardware, and what a step would cost.

        It is the placement that an `Embedding` with this traffic would choose there. Given
        `memory_bytes`, it is instead the quickest that keeps each device within that budget.
        """
        site = resolve(hardware), [devices], memory_bytes
        return _planning.plans(self._features, traffic, self._is_native, *site)[0]

    def init(
        self,
        key: Array,
        *,
        weights: Mapping[str, Any] | None = None,
        slots: Mapping[str, Mapping[str, Any]] | None = None,
        step: int = 0,
    ) -> State:
        """A new state. `weights` and `slots`, by table name, replace the first rows' values."""
        weights, slots = _portable.by_name("weights", weights), _portable.by_name("slots", slots)
        for name in (*weights, *slots):
            self._table(name)
        step = check_integer("step", np.asarray(step)[()], 0)
        for engine in self._engines:
            _portable.check_given(engine.stack, weights, slots)
        seed = jax.random.bits(key, (), jnp.uint32)
        if not _compat.is_traced(seed):
            self._check_fits()
        if self._grid is None:
            _say_if_not_sharded(self._tables.values())
        first_device = self._grid and self._grid.mesh.local_devices[0]
        with jax.default_device(first_device) if first_device else contextlib.nullcontext():
            storages = [_portable.build(engine, key, weights, slots) for engine in self._engines]
        small = (
            [np.zeros(2, np.float32) if e.stack.kind.has_l2 else None for e in self._engines],
            [np.zeros((), np.int32) for _ in self._engines],
            np.int32(step),
            seed,
        )
        if self._grid is not None and self._grid.devices == 1:
            storages = jax.device_put(storages, self._grid.replicated)
        everywhere = None if self._grid is None else self._grid.replicated
        return State(self._layout, storages, *from_local(small, everywhere))

    def prepare(self, inputs: Any) -> Ids:
        """Check a batch on the host, pad it, and move it to the device.

        Each feature takes an integer array of any shape, or `Bags`. A feature that is left out,
        or None, is not looked up. With several processes, all call this together, each with its
        own share of the batch.
        """
        given = self._nest.flatten("The ids", inputs)
        flats = [
            flatten(k, f, given[k]) for k, f in self._features.items() if given.get(k) is not None
        ]
        if not flats:
            raise ValueError(
                f"prepare got no ids. Give some of the features {list(self._features)}."
            )
        return _prepare.prepare(self._engines, self._grid, flats, self._ids_layout)

    def lookup(self, state: State, ids: Ids) -> Any:
        """The float32 vectors of each feature in `ids`. An empty bag gives zeros."""
        self._check_state(state)
        self._check_ids(ids)
        if leading := _batches.leading_shape(ids):
            raise ValueError(
                f"lookup takes one batch, but these ids stack {leading} of them. Use lax.scan."
            )
        vectors: dict[str, Array] = {}
        for index, (engine, members) in enumerate(zip(self._engines, ids._members, strict=True)):
            if not members:
                continue
            names, shapes = zip(*members, strict=True)
            segments = _batches.segments(engine.stack, self._features, members)
            inputs = state.storages[index], state.context(index), ids._entries[index]
            with jax.named_scope(f"lookup_{engine.stack.tables[0].name}"):
                arrays, fence = engine.lookup(segments, shapes, *inputs)
            state.note_read(index, fence)
            vectors.update(zip(names, arrays, strict=True))
        return self._nest.build(vectors)

    def update(self, state: State, ids: Ids | Sequence[Ids], grads: Any) -> State:
        """One optimizer step on the rows in `ids`, given the gradient of their vectors.

        It runs in place inside a `jax.jit` that donates `state`, and copies the tables otherwise.
        Micro-batches, as two lists or stacked along a new first axis, add up to a single step.
        """
        self._check_state(state)
        self._check_optimizers()
        parts = self._micro_batches(ids, grads)
        storages, clocks = list(state.storages), list(state.clocks)
        for index, engine in enumerate(self._engines):
            stack = engine.stack
            optimizer, clock = stack.kind.optimizer, clocks[index]
            if optimizer is None:
                continue
            gather = functools.partial(_batches.with_gradients, stack, self._features)
            batches = [batch for part, flat in parts for batch in gather(part, index, flat)]
            if batches or optimizer._moves_idle_rows:
                context = state.context(index)
                context = context._replace(seed=step_seed(state.seed, state.step, index))
                with jax.named_scope(f"update_{stack.tables[0].name}"):
                    storages[index] = engine.update(storages[index], context, batches)
            if clock is not None:
                h = optimizer._at(state.step)
                clocks[index] = advance_clock(clock, h.l2 * h.learning_rate)
        step = next_step(state.step)
        return State(self._layout, storages, clocks, list(state.fences), step, state.seed)

    def gradient_norm(self, ids: Ids | Sequence[Ids], grads: Any) -> Array:
        """The L2 norm of the gradient of all trained tables, as dense arrays would have it.

        A row's gradients are summed first, over features, micro-batches and devices. Frozen tables
        are left out. It takes what `update` takes, and gives one float32 scalar on every device.
        """
        self._check_optimizers()
        parts = self._micro_batches(ids, grads)
        total = jnp.zeros((), jnp.float32)
        for index, engine in enumerate(self._engines):
            if engine.stack.kind.optimizer is None:
                continue
            gather = functools.partial(_batches.with_gradients, engine.stack, self._features)
            batches = [batch for part, flat in parts for batch in gather(part, index, flat)]
            if batches:
                with jax.named_scope(f"gradient_norm_{engine.stack.tables[0].name}"):
                    total += engine.squared_gradient_norm(batches)
        return jnp.sqrt(total)

    def weights(self, state: State, table: str, ids: Any = None) -> Any:
        """A copy of a table's [rows, dim] values in its dtype, or of the rows in `ids`.

        From several devices it is a NumPy array, since it need not fit on any one of them.
        """
        return self._read(state, table, ids, slots=False)

    def slots(self, state: State, table: str, ids: Any = None) -> dict[str, Any]:
        """A copy of a table's optimizer state by slot name, in the form of `weights`."""
        return self._read(state, table, ids, slots=True)

    def _check_optimizers(self) -> None:
        for table in self._tables.values():
            if table.optimizer is Unset.UNSET:
                raise ValueError(
                    f"Table {table.name!r} has no optimizer. Give it one, such as "
                    "optimizer=oarlock.optim.Adagrad(0.05), or freeze it with optimizer=None."
                )

    def _check_fits(self) -> None:
        _planning.check_fits(self._features, None, self._grid)

    def _read(self, state: State, name: str, ids: Any, slots: bool) -> Any:
        self._check_state(state)
        table = self._table(name)
        index = next(i for i, e in enumerate(self._engines) if name in e.stack.first_rows)
        read = functools.partial(
            self._engines[index].read, state.storages[index], state.clocks[index], table, slots
        )
        if ids is None:
            return read(None)
        ids = integers("ids", ids)
        if (invalid := invalid_ids("ids", ids, name, table.rows, "zero")) is not None:
            raise ValueError(
                f"Table {name!r} has {table.rows} rows, so it has no id {ids[invalid].flat[0]}."
            )
        rows = read(ids.astype(np.int32).ravel())
        return jax.tree.map(lambda x: x.reshape((*ids.shape, *x.shape[1:])), rows)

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
                "This state belongs to an Embedding with other tables or devices. Move it with "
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


def _say_if_not_sharded(tables: Iterable[Table]) -> None:
    split = [table for table in tables if table.sharding in ("rows", "columns")]
    if split and jax.device_count() > 1:
        warnings.warn(
            f"The table {split[0].name!r} has sharding={split[0].sharding!r}, but the Embedding "
            f"has no mesh, so it uses one of the {jax.device_count()} devices. To use all, pass "
            'jax.sharding.Mesh(jax.devices(), "model").',
            stacklevel=3,
        )
