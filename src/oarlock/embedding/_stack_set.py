"""Arranges an `Embedding`'s tables into stacks, and checks that a state or a batch is theirs."""

import dataclasses
import hashlib
from collections.abc import Iterable

import jax

from oarlock._base.checks import suggest
from oarlock._base.types import PyTree
from oarlock.cost.traffic import Traffic
from oarlock.embedding import kernels, planner
from oarlock.embedding._engine import Engine
from oarlock.embedding._feature_tree import FeatureTree
from oarlock.embedding._local_engine import LocalEngine
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import distinct_tables, stack_tables
from oarlock.embedding._state import State
from oarlock.embedding.keyed import KeyedEngine, ShardedKeyedEngine
from oarlock.embedding.prepare import Ids, Preparer
from oarlock.embedding.sharded import ShardedEngine
from oarlock.runtime.joining import connect


class StackSet:
    """What the methods of an `Embedding` work with. The arguments are those of `Embedding`.

    Attributes:
        feature_tree: The features in the user's structure.
        features: By name, in the order of their names.
        tables: By name, in the same order.
        mesh: The devices and each table's sharding, or None for the default device.
        engines: One for each stack. A state and a batch list their stacks in the same order.
        state_layout: The digest that marks the states of these stacks.
        preparer: Packs batches of ids for these stacks.
    """

    def __init__(
        self,
        features: PyTree,
        mesh: jax.sharding.Mesh | None,
        axis: str | None,
        kernel_choice: str,
        traffic: Traffic | None,
    ) -> None:
        self.feature_tree = FeatureTree(features)
        self.features = dict(sorted(self.feature_tree.features.items()))
        if not self.features:
            raise ValueError("An Embedding needs at least one Feature.")
        backends = kernels.select(kernel_choice)
        self.tables = {table.name: table for table in distinct_tables(self.features)}

        self.mesh = None if mesh is None else TableMesh.checked(mesh, axis)
        if self.mesh is not None and self.mesh.num_devices > 1:
            shardings = planner.choose_shardings(self.features, traffic, self.mesh)
            self.mesh = dataclasses.replace(self.mesh, shardings=shardings)
        if traffic is not None:
            planner.check_fits(self.features, traffic, self.mesh)
        self.engines = _make_engines(self.tables.values(), backends, self.mesh)

        # A state's arrays and a batch's rows mean nothing to an Embedding that stacks differently.
        signatures = [engine.signature() for engine in self.engines]
        tables_read = [(name, feature.table.name) for name, feature in self.features.items()]
        self.state_layout = _digest(signatures)
        self._ids_layout = _digest((signatures, tables_read))
        self.preparer = Preparer(self.features, self.engines, self.mesh, self._ids_layout)

    def table(self, name: str) -> Table:
        """Returns the table that a user has named."""
        if name not in self.tables:
            raise ValueError(f"There is no table {name!r}. {suggest(name, self.tables)}")
        return self.tables[name]

    def index_of(self, table: str) -> int:
        """Returns the position of the stack that has a table."""
        name = self.table(table).name
        return next(i for i, engine in enumerate(self.engines) if name in engine.stack.first_rows)

    def given_ids(self, inputs: PyTree) -> dict[str, PyTree]:
        """Returns the ids in the argument of `Embedding.prepare`, in the order of `features`."""
        given = self.feature_tree.flatten("The ids", inputs)
        given = {name: given[name] for name in self.features if given.get(name) is not None}
        if not given:
            raise ValueError(
                f"prepare got no ids. Give some of the features {list(self.features)}."
            )
        return given

    def check_fits(self) -> None:
        """Refuses tables whose state alone is too large for their devices."""
        planner.check_fits(self.features, None, self.mesh)

    def check_state(self, state: object) -> None:
        """Refuses anything but a state of these stacks."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from Embedding.init, got {type(state).__name__}.")
        if state.layout != self.state_layout:
            raise ValueError(
                "This state belongs to an Embedding with other tables or devices. Move it with "
                "init(key, weights=, slots=, step=)."
            )

    def checked_ids(self, ids: object) -> Ids:
        """Returns `ids`, if they are a batch that was prepared for these stacks."""
        if not isinstance(ids, Ids):
            raise TypeError(f"ids must come from Embedding.prepare, got {type(ids).__name__}.")
        if ids.layout != self._ids_layout:
            raise ValueError(
                "These ids were prepared by an Embedding with other features or tables."
            )
        return ids


def _make_engines(
    tables: Iterable[Table],
    backends: tuple[kernels.TableKernels, ...],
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


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
