"""Which device holds each row and column of a stack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock._base.checks import check_choice
from oarlock.embedding._layout import owners_for
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack
from oarlock.runtime.placing import by_task


@dataclass(frozen=True)
class Grid:
    """A mesh whose devices all share a batch, and whose `axis` shares the tables."""

    mesh: Mesh
    axis: str
    #: By table name.
    shardings: Mapping[str, str] = field(default_factory=dict, hash=False)

    @staticmethod
    def over(mesh: Mesh, axis: str | None) -> "Grid":
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
        if axis is None and (len(mesh.axis_names) == 1 or mesh.size == 1):
            axis = mesh.axis_names[0]
        check_choice("The axis to split tables along", axis, mesh.axis_names)
        if mesh.is_multi_process and len(by_task(list(mesh.devices.flat))) < jax.process_count():
            raise ValueError("A mesh must have devices of every process, or of this one alone.")
        assert axis is not None
        return Grid(mesh, axis)

    @property
    def devices(self) -> int:
        return self.mesh.size

    @property
    def local_devices(self) -> int:
        return len(self.mesh.local_devices)

    @property
    def shards(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(self.mesh.axis_names)

    @property
    def copy_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.axes if name != self.axis)

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, P())

    @property
    def by_device(self) -> NamedSharding:
        """Splits an array's first axis over all devices."""
        return NamedSharding(self.mesh, P(self.axes if self.devices > 1 else None))

    def sharding(self, table: Table) -> str:
        return self.shardings[table.name]

    def strategy(self, table: Table) -> str:
        """A whole table is a table by rows with one owner, so the two share their exchanges."""
        sharding = self.sharding(table)
        return "rows" if sharding == "table" else sharding

    def run(self, function: Callable[..., Any], specs: tuple[P, ...], out: Any, *args: Any) -> Any:
        """`function` on each device's part of `args`."""
        explicit = {
            name
            for name, kind in zip(self.axes, self.mesh.axis_types, strict=True)
            if kind == AxisType.Explicit
        }
        if explicit:
            # Along an explicit axis, JAX moves an operand only when told to.
            args = tuple(
                jax.reshard(arg, NamedSharding(self.mesh, _restricted(spec, explicit)))
                for arg, spec in zip(args, specs, strict=True)
            )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False
        )(*args)


class Home(NamedTuple):
    """Id `i` is in row `first_row + i // spread` of shard `(shard + i % spread) % shards`.

    Dealing rows out in turn keeps shards even when ids are numbered by frequency.
    """

    first_row: Any
    shard: Any
    spread: Any

    def locate(self, ids: Any, shards: int) -> tuple[Any, Any]:
        return (self.shard + ids % self.spread) % shards, self.first_row + ids // self.spread


class Placement:
    """Every shard holds an array of [rows, width]."""

    def __init__(self, stack: Stack, grid: Grid) -> None:
        self.grid = grid
        self.strategy = grid.strategy(stack.tables[0])
        self.spec = P() if self.strategy == "replicated" else P(grid.axis)
        self.width = -(-stack.dim // grid.shards) if self.strategy == "columns" else stack.dim
        self.homes = {name: Home(first, 0, 1) for name, first in stack.first_rows.items()}
        self.rows = stack.rows
        if self.strategy != "rows":
            return
        used = np.zeros(grid.shards, int)
        dealt = [table for table in stack.tables if grid.sharding(table) == "rows"]
        # Each starts at another shard, so that all tables' id 0 do not meet on one.
        for turn, table in enumerate(dealt):
            self.homes[table.name] = Home(int(used[0]), turn % grid.shards, grid.shards)
            used += -(-table.rows // grid.shards)
        whole = [table for table in stack.tables if grid.sharding(table) == "table"]
        owners = owners_for([table.rows for table in whole], grid.shards)
        for table, shard in sorted(zip(whole, owners, strict=True), key=lambda pair: -pair[0].rows):
            self.homes[table.name] = Home(int(used[shard]), shard, 1)
            used[shard] += table.rows
        self.rows = int(used.max())


def _restricted(spec: P, axes: set[str]) -> P:
    parts = ((part,) if isinstance(part, str) else part or () for part in spec)
    return P(*(tuple(name for name in part if name in axes) or None for part in parts))
