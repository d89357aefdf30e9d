"""`Embedding`, the user's handle on a set of tables.

It checks what users pass, maps features to stacks, and leaves each stack's arrays to its engine.
"""

import contextlib
import dataclasses
import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from oarlock._base.checks import check_integer, suggest
from oarlock._base.id_checks import integers, integers_or_text, invalid_ids
from oarlock._base.keys import check_same_kind, key_bits, kind_of
from oarlock._base.types import HostArray, PyTree
from oarlock._compat import is_traced
from oarlock.cost.devices import Hardware
from oarlock.cost.plans import Plan
from oarlock.cost.traffic import Traffic
from oarlock.embedding import kernels as table_kernels
from oarlock.embedding import planner
from oarlock.embedding._building import (
    GivenRows,
    GivenValues,
    build_storage,
    check_given,
    check_is_dict,
)
from oarlock.embedding._building_keyed import build_keyed_storage, known_keys
from oarlock.embedding._engine import Engine
from oarlock.embedding._feature_tree import FeatureTree
from oarlock.embedding._gradients import GradientBatch, gradient_batches, segments_of
from oarlock.embedding._local_engine import LocalEngine
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Feature, Table, Unset
from oarlock.embedding._stack import distinct_tables, stack_tables
from oarlock.embedding._state import State, advance_clock
from oarlock.embedding._table_search import FoundKeys, search_table
from oarlock.embedding._top_k import checked_queries
from oarlock.embedding.kernels.keys import EVENTS
from oarlock.embedding.keyed import KeyedEngine, KnownKeys, ShardedKeyedEngine, Tally
from oarlock.embedding.prepare import Ids, Preparer
from oarlock.embedding.sharded import ShardedEngine
from oarlock.optim.tables import hyper_at, next_step
from oarlock.runtime.joining import connect
from oarlock.runtime.placing import from_local


class Embedding:
    """Looks features up in their tables, and updates only the rows that a batch touched.

    It holds no arrays: `init` makes the state, and the other methods take it. A training step
    calls `lookup`, differentiates the loss with respect to the vectors, and calls `update`.

    Args:
        features: A `Feature`, or a dict or any other pytree of them. Ids, vectors and gradients
            have the same structure.
        mesh: None for the default device. Otherwise batches are split over all of the mesh's
            devices, and tables as each one's `sharding` says.
        axis: The mesh axis that tables are split along; the other axes hold copies. It may be
            left out if there is only one.
        kernels: "native" for C++ on a CPU, "cuda" for CUDA on an NVIDIA GPU, "xla", or "auto" for
            native where it is installed. Whatever those do not serve runs on XLA.
        traffic: What a step will do, for choosing where `sharding` is None, and for refusing at
            once a job that would not fit. Without it, the choice is for 4,096 examples a device
            and ids that follow Zipf's law.

    Raises:
        TypeError: If `features` holds anything but features, or `mesh` is no mesh.
        ValueError: If two features or two different tables share a name, the kernels are not
            available, or the job that `traffic` describes does not fit in memory.

    Example:
        >>> import functools
        >>> import jax
        >>> import oarlock as ol
        >>> items = ol.Table("item", rows=3, dim=1, optimizer=ol.optim.SGD(0.25))
        >>> embedding = ol.Embedding({"item": ol.Feature(items)})
        >>> state = embedding.init(jax.random.key(0), weights={"item": [[1.0], [2.0], [4.0]]})
        >>> @functools.partial(jax.jit, donate_argnums=0)
        ... def step(state, ids):
        ...     vectors = embedding.lookup(state, ids)
        ...     grads = jax.grad(lambda vectors: (vectors["item"] ** 2).sum())(vectors)
        ...     return embedding.update(state, ids, grads)
        >>> state = step(state, embedding.prepare({"item": [0, 2]}))
        >>> embedding.weights(state, "item").tolist()
        [[0.5], [2.0], [2.0]]
    """

    def __init__(
        self,
        features: PyTree,
        mesh: jax.sharding.Mesh | None = None,
        *,
        axis: str | None = None,
        kernels: str = "auto",
        traffic: Traffic | None = None,
    ) -> None:
        self._feature_tree = FeatureTree(features)
        self._features = dict(sorted(self._feature_tree.features.items()))
        if not self._features:
            raise ValueError("An Embedding needs at least one Feature.")
        backends = table_kernels.select(kernels)
        self._allows_native_kernels = kernels != "xla"
        self._tables = {table.name: table for table in distinct_tables(self._features)}

        self._mesh = None if mesh is None else TableMesh.checked(mesh, axis)
        if self._mesh is not None and self._mesh.num_devices > 1:
            shardings = planner.choose_shardings(self._features, traffic, self._mesh)
            self._mesh = dataclasses.replace(self._mesh, shardings=shardings)
        if traffic is not None:
            planner.check_fits(self._features, traffic, self._mesh)
        self._engines = _make_engines(self._tables.values(), backends, self._mesh)

        # A state's arrays and a batch's rows mean nothing to an Embedding that stacks differently.
        signatures = [engine.signature() for engine in self._engines]
        tables_read = [(name, feature.table.name) for name, feature in self._features.items()]
        self._state_layout = _digest(signatures)
        self._ids_layout = _digest((signatures, tables_read))
        self._preparer = Preparer(self._features, self._engines, self._mesh, self._ids_layout)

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
        return None if self._mesh is None else self._mesh.mesh

    @property
    def shardings(self) -> dict[str, str]:
        """By table name, the sharding that it was given or that the planner chose.

        On one device every table is "replicated".
        """
        chosen = {} if self._mesh is None else self._mesh.shardings
        return {name: chosen.get(name, "replicated") for name in self._tables}

    def plan(
        self,
        traffic: Traffic,
        *,
        hardware: Hardware | str | os.PathLike[str] = "local",
        devices: int = 1,
        memory_bytes: float | None = None,
    ) -> Plan:
        """Finds the quickest placement of these tables on any hardware, and what a step costs.

        It allocates nothing, and needs none of that hardware.

        Args:
            traffic: What a step will do.
            hardware: "local", a name such as "h100", the path of a TOML file, or a `Hardware`.
            devices: How many devices there are in all.
            memory_bytes: A budget for each device. With it, the plan is the quickest within the
                budget. Without it, the plan is what an `Embedding` would choose there.

        Returns:
            The plan. If nothing fits, it is the one that needs the least memory, with remedies.

        Raises:
            ValueError: If the traffic names an unknown feature or table, the hardware is unknown,
                or there are more devices than examples.

        Example:
            >>> import oarlock as ol
            >>> users = ol.Table("user", 400_000_000, 128, ol.optim.Adagrad(0.1))
            >>> embedding = ol.Embedding(ol.Feature(users))
            >>> plan = embedding.plan(ol.cost.Traffic(batch_size=4096), hardware="a100", devices=4)
            >>> plan.fits, plan.fewest_devices
            (False, 6)
        """
        (plan,) = planner.plans(
            self._features, traffic, self._allows_native_kernels, hardware, [devices], memory_bytes
        )
        return plan

    def init(
        self,
        key: Array,
        *,
        weights: Mapping[str, GivenRows] | None = None,
        slots: Mapping[str, Mapping[str, GivenRows]] | None = None,
        step: int = 0,
        keys: Mapping[str, npt.ArrayLike | KnownKeys] | None = None,
    ) -> State:
        """Makes a new state. It takes back what `weights` and `slots` give, on any mesh.

        Args:
            key: A JAX random key. A table's initial values depend on it and on the table's name,
                but not on the other tables or on the sharding.
            weights: By table name, [n, dim] values for its first n rows. Any others start afresh.
            slots: By table name and then slot name, values for the first rows in the same way.
            step: The number of updates so far, which schedules and Adam read.
            keys: By the name of a table with keys, distinct ones that start with a row. Its
                `weights` and `slots` then have a row for each, and may end with the shared row.

        Returns:
            An opaque pytree of which only `step` may be read.

        Raises:
            TypeError: If `weights` or `slots` is not a dict.
            ValueError: If a name is unknown, values or keys do not fit their table, or the tables
                do not fit in memory. The last is found before anything is allocated.

        Example:
            >>> import jax
            >>> import oarlock as ol
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("item", rows=100, dim=2)))
            >>> state = embedding.init(jax.random.key(0), weights={"item": [[1.0, 2.0]]}, step=7)
            >>> embedding.weights(state, "item")[0].tolist(), int(state.step)
            ([1.0, 2.0], 7)
        """
        given = GivenValues.of(weights, slots)
        for name in (*given.weights, *given.slots):
            self._table(name)
        step = check_integer("step", np.asarray(step)[()], 0)
        check_is_dict("keys", keys)
        known = {name: known_keys(self._table(name), x, step) for name, x in (keys or {}).items()}
        given = given._replace(keys=known)
        for name, table_keys in known.items():
            self._preparer.note_kind(f"keys[{name!r}]", name, table_keys.tally.kind)
        for engine in self._engines:
            check_given(engine.stack, given)
        seed = jax.random.bits(key, (), jnp.uint32)
        # A traced call allocates nothing, and may be meant for other hardware.
        if not is_traced(seed):
            self._check_fits()

        mesh = self._mesh
        if mesh is None:
            _warn_if_meant_for_a_mesh(self._tables.values())
        with _default_device_in(mesh):
            storages = [
                build_keyed_storage(engine, mesh, seed, given)
                if isinstance(engine, KeyedEngine)
                else build_storage(engine, key, given)
                for engine in self._engines
            ]
        if mesh is not None and mesh.num_devices == 1:
            storages = jax.device_put(storages, mesh.replicated)

        configs = [engine.stack.config for engine in self._engines]
        clocks = [np.zeros(2, np.float32) if config.has_l2 else None for config in configs]
        fences = [np.zeros((), np.int32) for _ in configs]
        replicated = None if mesh is None else mesh.replicated
        scalars = from_local((clocks, fences, np.int32(step), seed), replicated)
        return State(self._state_layout, storages, *scalars)

    def prepare(self, inputs: PyTree) -> Ids:
        """Checks a batch of ids, pads it, and moves it to the devices.

        Called before the jitted step, it runs on the host, and the arrays may be reused as soon as
        it returns. With several processes, all call it together, each with its own share of the
        batch.

        Under `jit` it takes the whole batch as traced arrays, and runs on the devices. Bags may
        then have padding after their last value. What would be a ValueError about the values makes
        the program fail when it runs, with the same message.

        Args:
            inputs: In the structure of the features, an integer array of any shape or `Bags` for
                each. A feature that is left out, or is None, is not looked up. A table with keys
                takes any 64-bit integers or text, but only on the host.

        Returns:
            A pytree to pass to `lookup` and `update`. By feature name, its `sequence_lengths`,
            `invalid_counts` and `truncated_counts` say what was found.

        Raises:
            TypeError: If ids are not integers, a table's keys mix integers and text, or the
                structure is wrong.
            ValueError: If an id is outside its table, bags are malformed, or the batch does not
                divide between the devices.

        Example:
            >>> import oarlock as ol
            >>> recent = ol.Feature(ol.Table("item", rows=10, dim=4), max_sequence_length=2)
            >>> embedding = ol.Embedding({"recent": recent})
            >>> ids = embedding.prepare({"recent": ol.Bags(values=[5, 6, 7, 1], lengths=[3, 1])})
            >>> ids.sequence_lengths["recent"].tolist(), int(ids.truncated_counts["recent"])
            ([2, 1], 1)
        """
        return self._preparer.prepare(self._given_ids(inputs))

    def lookup(self, state: State, ids: Ids) -> PyTree:
        """Looks a prepared batch up. Differentiate with respect to its result, not to `state`.

        Args:
            state: From `init` or `update`.
            ids: One batch from `prepare`.

        Returns:
            In the structure of the features, the float32 vectors of each that is in `ids`:
            [*ids.shape, dim] for an array, [*lengths.shape, dim] for bags, and
            [*lengths.shape, length, dim] for sequences. An empty bag gives zeros. On a mesh they
            are split along their first axis.

        Raises:
            TypeError: If `state` or `ids` is not from an `Embedding`.
            ValueError: If either is from one with other tables, or `ids` stacks several batches.

        Example:
            >>> import jax
            >>> import oarlock as ol
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("item", rows=3, dim=1), "sum"))
            >>> state = embedding.init(jax.random.key(0), weights={"item": [[1.0], [2.0], [4.0]]})
            >>> ids = embedding.prepare(ol.Bags(values=[0, 2, 1], lengths=[2, 0, 1]))
            >>> embedding.lookup(state, ids).tolist()
            [[5.0], [0.0], [2.0]]
        """
        self._check_state(state)
        self._check_ids(ids)
        if ids.stacked_shape:
            raise ValueError(
                f"lookup takes one batch, but these ids stack {ids.stacked_shape} of them. "
                "Use lax.scan."
            )
        vectors: dict[str, Array] = {}
        for index, engine in enumerate(self._engines):
            features = ids.features[index]
            if not features:
                continue
            with jax.named_scope(f"lookup_{engine.stack.name}"):
                arrays, fence = engine.lookup(
                    segments_of(engine.stack, features),
                    tuple(feature.shape for feature in features),
                    state.storages[index],
                    state.lookup_context(index),
                    ids.of_stack(index),
                )
            state.record_read(index, fence)
            for feature, array in zip(features, arrays, strict=True):
                vectors[feature.name] = array
        return self._feature_tree.unflatten(vectors)

    def update(self, state: State, ids: Ids | Sequence[Ids], grads: PyTree) -> State:
        """Takes one optimizer step on the rows in a batch. Each row's gradients are summed first.

        It works in place inside a `jax.jit` that donates `state`, and copies the tables otherwise.
        Only this method admits keys to a table, and evicts them.

        Args:
            state: From `init` or `update`.
            ids: A batch from `prepare`. Micro-batches, in a list or stacked along a new first
                axis, add up to a single step.
            grads: The gradient of the vectors that `lookup` gave, listed or stacked as `ids` is.
                A gradient of None skips its feature.

        Returns:
            The new state, whose `step` is one higher.

        Raises:
            TypeError: If `state` or `ids` is not from an `Embedding`, or a gradient is not
                floating point.
            ValueError: If a table was given no optimizer, or the gradients do not match the ids.

        Example:
            >>> import jax
            >>> import numpy as np
            >>> import oarlock as ol
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("item", 3, 1, ol.optim.SGD(1.0))))
            >>> state = embedding.init(jax.random.key(0), weights={"item": np.zeros((3, 1))})
            >>> state = embedding.update(state, embedding.prepare([2, 0, 2]), np.ones((3, 1)))
            >>> embedding.weights(state, "item").tolist()
            [[-1.0], [0.0], [-2.0]]
        """
        self._check_state(state)
        micro_batches = self._micro_batches(ids, grads)
        storages = list(state.storages)
        clocks = list(state.clocks)
        for index, engine in enumerate(self._engines):
            config = engine.stack.config
            if config.optimizer is None:
                continue
            batches = self._gradient_batches(index, micro_batches)
            if batches or config.updates_idle_rows:
                context = state.update_context(index)
                with jax.named_scope(f"update_{engine.stack.name}"):
                    if isinstance(engine, KeyedEngine):
                        updated: PyTree = engine.update(
                            storages[index], context, batches, state.seed
                        )
                    else:
                        updated = engine.update(storages[index], context, batches)
                storages[index] = updated
            clock = clocks[index]
            if clock is not None:
                h = hyper_at(config.optimizer, state.step)
                clocks[index] = advance_clock(clock, h.l2 * h.learning_rate)
        step = next_step(state.step)
        return State(self._state_layout, storages, clocks, list(state.fences), step, state.seed)

    def gradient_norm(self, ids: Ids | Sequence[Ids], grads: PyTree) -> Array:
        """Computes the L2 norm that the gradients of all trained tables would have as dense arrays.

        A row's gradients are summed first, over features, micro-batches and devices, with weights
        and combiners applied. Frozen tables are left out. Its work and memory follow the size of
        the batch and not of the tables. Every key counts as if it had a row of its own.

        Args:
            ids: As for `update`.
            grads: As for `update`.

        Returns:
            A float32 scalar, which is the same on every device. `jnp.hypot` joins it with the norm
            of the dense gradients, for one clip over both.

        Raises:
            TypeError: As `update` does.
            ValueError: As `update` does.

        Example:
            >>> import numpy as np
            >>> import oarlock as ol
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("item", 9, 1, ol.optim.SGD())))
            >>> ids = embedding.prepare([7, 7, 2])
            >>> float(embedding.gradient_norm(ids, np.array([[1.0], [2.0], [4.0]])))
            5.0
        """
        micro_batches = self._micro_batches(ids, grads)
        total = jnp.zeros((), jnp.float32)
        for index, engine in enumerate(self._engines):
            if engine.stack.config.optimizer is None:
                continue
            batches = self._gradient_batches(index, micro_batches)
            if batches:
                with jax.named_scope(f"gradient_norm_{engine.stack.name}"):
                    total += engine.squared_gradient_norm(batches)
        return jnp.sqrt(total)

    def top_k(
        self, state: State, table: str, queries: ArrayLike, k: int
    ) -> tuple[Array, Array | FoundKeys]:
        """Finds the rows of a table that have the highest dot products with each query.

        It is exact, and works under `jit` and on any sharding. Each device searches its own rows a
        block at a time, so memory does not grow with queries x rows.

        Args:
            state: From `init` or `update`.
            table: The table's name. Its rows are searched as `weights` gives them.
            queries: [..., dim] floats. On a mesh, every device gets all of them.
            k: How many rows to find for each query.

        Returns:
            The float32 scores, the highest first, and the int32 ids, both [..., k] and on every
            device. For a table with keys the ids are a pytree, which `np.asarray` turns into keys
            as `keys` gives them. Places for which there is no row have -inf and the id -1.

        Raises:
            ValueError: If there is no such table, the queries have another width, or `k` is
                below 1.

        Example:
            >>> import jax
            >>> import oarlock as ol
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("item", rows=3, dim=1)))
            >>> state = embedding.init(jax.random.key(0), weights={"item": [[1.0], [4.0], [2.0]]})
            >>> scores, ids = embedding.top_k(state, "item", [[0.5]], k=2)
            >>> scores.tolist(), ids.tolist()
            ([[2.0, 1.0]], [[1, 2]])
        """
        self._check_state(state)
        index = self._stack_index(table)
        return search_table(
            self._engines[index],
            self._mesh if self._mesh is not None and self._mesh.num_devices > 1 else None,
            self._tables[table],
            check_integer("k", k, 1),
            state.storages[index],
            state.clocks[index],
            checked_queries(queries, self._tables[table].dim),
        )

    def weights(self, state: State, table: str, ids: npt.ArrayLike | None = None) -> Any:
        """Copies a table's values, with any pending l2 decay applied.

        With several processes, all call it together.

        Args:
            state: From `init` or `update`.
            table: The table's name.
            ids: Integers of any shape, to read only those rows. For a table with keys they are
                keys, and one without a row gives the shared row. None then means `keys()`.

        Returns:
            [rows, dim] or [*ids.shape, dim] values in the table's dtype. From several devices or
            for keys it is a NumPy array, since it need not fit on any one device.

        Raises:
            ValueError: If there is no such table or id.

        Example:
            >>> import jax
            >>> import oarlock as ol
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("item", rows=100, dim=8)))
            >>> state = embedding.init(jax.random.key(0))
            >>> embedding.weights(state, "item", ids=[4, 2]).shape
            (2, 8)
        """
        return self._read(state, table, ids, slots=False)

    def slots(self, state: State, table: str, ids: npt.ArrayLike | None = None) -> dict[str, Any]:
        """Copies a table's optimizer state.

        Args:
            state: From `init` or `update`.
            table: The table's name.
            ids: As for `weights`.

        Returns:
            By slot name, float32 values in the form of `weights`. A slot that is kept for each
            row has no `dim` axis.

        Raises:
            ValueError: If there is no such table or id.

        Example:
            >>> import jax
            >>> import oarlock as ol
            >>> optimizer = ol.optim.RowwiseAdagrad(initial_accumulator_value=0.5)
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("item", 2, 8, optimizer)))
            >>> state = embedding.init(jax.random.key(0))
            >>> embedding.slots(state, "item")["accumulator"].tolist()
            [0.5, 0.5]
        """
        return self._read(state, table, ids, slots=True)

    def keys(self, state: State, table: str) -> HostArray:
        """Lists the keys that have a row. With several processes, all call it together.

        Args:
            state: From `init` or `update`.
            table: The name of a table with keys.

        Returns:
            The keys in rising order, as int64, or as uint64 if the table was given that type. Text
            is not kept, so for it they are its `Keys.fingerprints`, which every method takes too.

        Raises:
            ValueError: If there is no such table, or it has no keys.

        Example:
            >>> import jax
            >>> import oarlock as ol
            >>> embedding = ol.Embedding(ol.Feature(ol.Table("user", 100, 8, keys=ol.Keys())))
            >>> state = embedding.init(jax.random.key(0), keys={"user": [2**63 + 5, 7]})
            >>> embedding.keys(state, "user").tolist()
            [7, 9223372036854775813]
        """
        index, engine = self._keyed_engine(state, table)
        tally = self._tally(state, table)
        bits = engine.keys(state.storages[index], self._tables[table])
        # Sorting fingerprints by their field would take many times as long.
        return tally.typed(np.sort(bits)) if tally.kind == "text" else np.sort(tally.typed(bits))

    def key_counts(self, state: State, table: str) -> dict[str, int]:
        """Says how many keys a table has, and what all updates so far have done with its keys.

        Args:
            state: From `init` or `update`.
            table: The name of a table with keys.

        Returns:
            "keys" that have a row; "admissions" and "evictions" of keys; "sightings", which are all
            ids; "misses", those that read the shared row; and "overflows", the misses of keys that
            had reached `min_count` and found no free row. Many overflows call for more rows.

        Raises:
            ValueError: If there is no such table, or it has no keys.

        Example:
            >>> import jax
            >>> import numpy as np
            >>> import oarlock as ol
            >>> users = ol.Table("user", 2, 1, ol.optim.SGD(), keys=ol.Keys())
            >>> embedding = ol.Embedding(ol.Feature(users))
            >>> ids = embedding.prepare(["ann", "bob", "ann", "cy"])
            >>> state = embedding.update(embedding.init(jax.random.key(0)), ids, np.ones((4, 1)))
            >>> counts = embedding.key_counts(state, "user")
            >>> counts["keys"], counts["misses"], counts["overflows"]
            (2, 4, 1)
        """
        counts = self._tally(state, table).counts
        keys = counts["admissions"] - counts["evictions"]
        return {"keys": keys} | {event: counts[event] for event in EVENTS}

    def _given_ids(self, inputs: PyTree) -> dict[str, PyTree]:
        given = self._feature_tree.flatten("The ids", inputs)
        given = {name: given[name] for name in self._features if given.get(name) is not None}
        if not given:
            raise ValueError(
                f"prepare got no ids. Give some of the features {list(self._features)}."
            )
        return given

    def _tally(self, state: State, table: str) -> Tally:
        """Reads a keyed table's counters, and has `prepare` insist on the kind of its keys."""
        index, engine = self._keyed_engine(state, table)
        tally = engine.tally(state.storages[index], self._tables[table])
        self._preparer.note_kind("This state", table, tally.kind)
        return tally

    def _keyed_engine(self, state: State, table: str) -> tuple[int, KeyedEngine]:
        self._check_state(state)
        index = self._stack_index(table)
        engine = self._engines[index]
        if not isinstance(engine, KeyedEngine):
            raise ValueError(f"Table {table!r} takes row numbers, and has no keys.")
        return index, engine

    def _stack_index(self, table: str) -> int:
        name = self._table(table).name
        return next(i for i, engine in enumerate(self._engines) if name in engine.stack.first_rows)

    def _read(self, state: State, name: str, ids: npt.ArrayLike | None, *, slots: bool) -> PyTree:
        self._check_state(state)
        table = self._table(name)
        index = self._stack_index(name)
        engine = self._engines[index]
        storage = state.storages[index]
        clock = state.clocks[index]
        if isinstance(engine, KeyedEngine):
            ids = self.keys(state, name) if ids is None else integers_or_text("ids", ids)
            check_same_kind("ids", name, self._tally(state, name).kind, kind_of(ids))
            rows = engine.read(storage, clock, table, key_bits("ids", ids.ravel()), slots=slots)
        elif ids is None:
            return engine.read(storage, clock, table, None, slots=slots)
        else:
            ids = integers("ids", ids)
            is_invalid = invalid_ids("ids", ids, name, table.rows, "zero")
            if is_invalid is not None:
                first = ids[is_invalid].flat[0]
                raise ValueError(f"Table {name!r} has {table.rows} rows, so it has no id {first}.")
            rows = engine.read(storage, clock, table, ids.astype(np.int32).ravel(), slots=slots)
        return jax.tree.map(lambda array: array.reshape((*ids.shape, *array.shape[1:])), rows)

    def _micro_batches(self, ids: Ids | Sequence[Ids], grads: PyTree) -> list["_MicroBatch"]:
        """Checks the arguments of `update`, and names each gradient after its feature."""
        for table in self._tables.values():
            if table.optimizer is Unset.UNSET:
                raise ValueError(
                    f"Table {table.name!r} has no optimizer. Give it one, such as "
                    "optimizer=oarlock.optim.Adagrad(0.05), or freeze it with optimizer=None."
                )
        if not isinstance(ids, list | tuple):
            return [self._micro_batch(ids, grads)]
        if not isinstance(grads, list | tuple) or len(grads) != len(ids):
            raise ValueError(f"{len(ids)} micro-batches of ids need a list of as many gradients.")
        return [self._micro_batch(*pair) for pair in zip(ids, grads, strict=True)]

    def _micro_batch(self, ids: object, grads: PyTree) -> "_MicroBatch":
        checked = self._check_ids(ids)
        by_feature = self._feature_tree.flatten("The gradients", grads)
        prepared = set(checked.feature_names)
        for name, grad in by_feature.items():
            if grad is not None and name not in prepared:
                raise ValueError(f"Feature {name!r} has a gradient but is not in the ids.")
        return _MicroBatch(checked, by_feature)

    def _gradient_batches(
        self, index: int, micro_batches: Sequence["_MicroBatch"]
    ) -> list[GradientBatch]:
        """Returns the part of each micro-batch that belongs to the stack with this index."""
        batches = []
        for ids, grads in micro_batches:
            batches += gradient_batches(self._engines[index].stack, index, ids, grads)
        return batches

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            raise ValueError(f"There is no table {name!r}. {suggest(name, self._tables)}")
        return self._tables[name]

    def _check_fits(self) -> None:
        """Refuses tables whose state alone is too large for their devices."""
        planner.check_fits(self._features, None, self._mesh)

    def _check_state(self, state: object) -> None:
        if not isinstance(state, State):
            raise TypeError(f"state must come from Embedding.init, got {type(state).__name__}.")
        if state.layout != self._state_layout:
            raise ValueError(
                "This state belongs to an Embedding with other tables or devices. Move it with "
                "init(key, weights=, slots=, step=)."
            )

    def _check_ids(self, ids: object) -> Ids:
        if not isinstance(ids, Ids):
            raise TypeError(f"ids must come from Embedding.prepare, got {type(ids).__name__}.")
        if ids.layout != self._ids_layout:
            raise ValueError(
                "These ids were prepared by an Embedding with other features or tables."
            )
        return ids


class _MicroBatch(NamedTuple):
    ids: Ids
    #: By feature name.
    grads: dict[str, ArrayLike | None]


def _make_engines(
    tables: Iterable[Table],
    backends: tuple[table_kernels.TableKernels, ...],
    mesh: TableMesh | None,
) -> list[Engine | KeyedEngine]:
    """Stacks the tables, and returns an engine for each stack."""
    if mesh is None or mesh.num_devices == 1:
        platform = None if mesh is None else mesh.mesh.devices.flat[0].platform
        return [
            KeyedEngine(stack, platform=platform) if stack.is_keyed else LocalEngine(stack)
            for stack in stack_tables(tables, backends)
        ]
    engines: list[Engine | KeyedEngine] = [
        ShardedKeyedEngine(stack, mesh) if stack.is_keyed else ShardedEngine(stack, mesh)
        for stack in stack_tables(tables, backends, mesh.strategies)
    ]
    connect(mesh.mesh)
    return engines


def _default_device_in(mesh: TableMesh | None) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which new arrays go to the first local device of a mesh, if given."""
    if mesh is None:
        return contextlib.nullcontext()
    return jax.default_device(mesh.mesh.local_devices[0])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _warn_if_meant_for_a_mesh(tables: Iterable[Table]) -> None:
    split = [table for table in tables if table.sharding in ("rows", "columns")]
    if split and jax.device_count() > 1:
        warnings.warn(
            f"The table {split[0].name!r} has sharding={split[0].sharding!r}, but the Embedding "
            f"has no mesh, so it uses one of the {jax.device_count()} devices. To use all, pass "
            'jax.sharding.Mesh(jax.devices(), "model").',
            stacklevel=3,
        )
