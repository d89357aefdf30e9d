"""`Embedding`, the user's handle on a set of tables.

This module has its interface and documentation. `_stack_set` arranges the tables, and the work is
done in `_initial_state`, `prepare`, `_stepping` and `_reading`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from oarlock._base.types import HostArray, PyTree
from oarlock.cost.devices import Hardware
from oarlock.cost.plans import Plan
from oarlock.cost.traffic import Traffic
from oarlock.embedding import _reading, _stepping, planner
from oarlock.embedding._building import GivenRows
from oarlock.embedding._initial_state import initial_state
from oarlock.embedding._specs import Feature, Table
from oarlock.embedding._stack_set import StackSet
from oarlock.embedding._state import State
from oarlock.embedding._table_search import FoundKeys
from oarlock.embedding.keyed import KnownKeys
from oarlock.embedding.prepare import Ids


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
        kernels: "auto" uses the C++ kernels on a CPU if they are installed, and XLA otherwise.
            "native" insists on the C++ kernels, "cuda" on those for NVIDIA GPUs, and "xla" uses
            neither. An operation that the chosen kernels lack runs on XLA.
        traffic: Describes a step's batch. The planner uses it to choose a sharding for each table
            that has none, and a job that would not fit in memory is refused at once. Without it,
            the planner assumes 4,096 examples for each device, and ids that follow Zipf's law.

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
        self._stacks = StackSet(features, mesh, axis, kernels, traffic)
        self._allows_native_kernels = kernels != "xla"

    @property
    def features(self) -> dict[str, Feature]:
        """The features by name. A nested feature's name is its path, joined with "/"."""
        return dict(self._stacks.features)

    @property
    def tables(self) -> dict[str, Table]:
        """The tables by name."""
        return dict(self._stacks.tables)

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The mesh that it was given, or None for the default device."""
        return None if self._stacks.mesh is None else self._stacks.mesh.mesh

    @property
    def shardings(self) -> dict[str, str]:
        """By table name, the sharding that it was given or that the planner chose.

        On one device every table is "replicated".
        """
        chosen = {} if self._stacks.mesh is None else self._stacks.mesh.shardings
        return {name: chosen.get(name, "replicated") for name in self._stacks.tables}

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
            self._stacks.features,
            traffic,
            self._allows_native_kernels,
            hardware,
            [devices],
            memory_bytes,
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
        """Makes a new state, with fresh values or with those from `weights` and `slots`.

        Args:
            key: A JAX random key. A table's initial values depend on it and on the table's name,
                but not on the other tables or on the sharding.
            weights: By table name, [n, dim] values for its first n rows. Any others start afresh.
            slots: By table name and then slot name, values for the first rows in the same way.
            step: The number of updates so far, which schedules and Adam read.
            keys: By the name of a table with keys, the distinct keys that start with a row. That
                table's `weights` and `slots` then have one row for each key, and may end with one
                more for the shared row.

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
        return initial_state(self._stacks, key, weights, slots, step, keys)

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
        return self._stacks.preparer.prepare(self._stacks.given_ids(inputs))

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
        return _stepping.lookup(self._stacks, state, ids)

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
        return _stepping.update(self._stacks, state, ids, grads)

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
        return _stepping.gradient_norm(self._stacks, ids, grads)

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
        return _reading.top_k(self._stacks, state, table, queries, k)

    def weights(self, state: State, table: str, ids: npt.ArrayLike | None = None) -> Any:
        """Copies a table's values, with any pending l2 decay applied.

        With several processes, all call it together.

        Args:
            state: From `init` or `update`.
            table: The table's name.
            ids: Integers of any shape, to read only those rows, or None for all rows. A table with
                keys takes keys here. A key without a row gives the shared row, and None gives the
                rows in the order of `keys`.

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
        return _reading.rows(self._stacks, state, table, ids, slots=False)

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
        return _reading.rows(self._stacks, state, table, ids, slots=True)

    def keys(self, state: State, table: str) -> HostArray:
        """Lists the keys that have a row. With several processes, all call it together.

        Args:
            state: From `init` or `update`.
            table: The name of a table with keys.

        Returns:
            The keys in rising order, as int64, or as uint64 if the table was given that type. A
            table does not store text, so text keys come as their `Keys.fingerprints`. Every method
            that takes keys also takes fingerprints.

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
        return _reading.keys(self._stacks, state, table)

    def key_counts(self, state: State, table: str) -> dict[str, int]:
        """Says how many keys a table has, and what all updates so far have done with its keys.

        Args:
            state: From `init` or `update`.
            table: The name of a table with keys.

        Returns:
            Six counts by name. "keys" is how many keys have a row now. "admissions" and "evictions"
            count the keys that got a row and that lost one. "sightings" counts all ids that
            `update` has seen, and "misses" those that read the shared row. "overflows" counts the
            misses of keys that had reached `min_count` and found no free row. If there are many
            overflows, the table needs more rows.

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
        return _reading.key_counts(self._stacks, state, table)
