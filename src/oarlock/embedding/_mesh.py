"""A mesh of devices, as tables and their batches use it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock._base.checks import check_choice
from oarlock._base.types import PyTree
from oarlock.optim.tables import expand_like
from oarlock.runtime.placing import by_task

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class TableMesh:
    """A mesh whose devices all share a batch, and one of whose axes shares the tables.

    Each position along `axis` is a shard. Along any other axis, devices hold copies of one shard.
    """

    mesh: Mesh
    axis: str
    #: By table name, "replicated", "table", "rows" or "columns". It is empty for a single device.
    shardings: Mapping[str, str] = field(default_factory=dict, hash=False)

    @staticmethod
    def checked(mesh: Mesh, axis: str | None) -> "TableMesh":
        """Checks a user's mesh and axis. The axis may be None if it makes no difference."""
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
        if axis is None and (len(mesh.axis_names) == 1 or mesh.size == 1):
            axis = mesh.axis_names[0]
        check_choice("The axis to split tables along", axis, mesh.axis_names)
        if mesh.is_multi_process and len(by_task(list(mesh.devices.flat))) < jax.process_count():
            raise ValueError("A mesh must have devices of every process, or of this one alone.")
        assert axis is not None
        return TableMesh(mesh, axis)

    @property
    def num_devices(self) -> int:
        return self.mesh.size

    @property
    def num_local_devices(self) -> int:
        """How many of the devices belong to this process."""
        return len(self.mesh.local_devices)

    @property
    def num_shards(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def all_axes(self) -> tuple[str, ...]:
        return tuple(self.mesh.axis_names)

    @property
    def copy_axes(self) -> tuple[str, ...]:
        """The axes along which devices hold the same shard."""
        return tuple(name for name in self.all_axes if name != self.axis)

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, P())

    @property
    def batch_sharding(self) -> NamedSharding:
        """Splits an array's first axis over all devices."""
        return NamedSharding(self.mesh, P(self.all_axes if self.num_devices > 1 else None))

    @property
    def strategies(self) -> dict[str, str]:
        """By table name, how its rows are exchanged: "replicated", "rows" or "columns".

        A whole table on one shard is a table by rows with a single owner, so the two shardings
        share a stack and its exchanges.
        """
        return {
            table: "rows" if sharding == "table" else sharding
            for table, sharding in self.shardings.items()
        }

    def sum_once(self, value: jax.Array, copy_axes: tuple[str, ...]) -> jax.Array:
        """Inside `shard_map`, sums a value over the devices, of which some hold copies of it.

        Only the first copy counts, so that all devices get the same bits.
        """
        for axis in copy_axes:
            value = jnp.where(jax.lax.axis_index(axis) == 0, value, 0)
        return jax.lax.psum(value, self.all_axes)

    def from_owners(self, rows: jax.Array, is_own: jax.Array) -> jax.Array:
        """Inside `shard_map`, gives all shards each row as the one shard that owns it has it."""
        own = jnp.where(expand_like(is_own, rows), rows.astype(jnp.float32), 0)
        return jax.lax.psum(own, self.axis).astype(rows.dtype)

    def on_each_device(
        self,
        function: Callable[..., _Result],
        in_specs: tuple[P, ...],
        out_specs: P | tuple[P, ...],
        *args: PyTree,
    ) -> _Result:
        """Runs `function` on each device's part of `args`, with `jax.shard_map`."""
        explicit_axes = {
            name
            for name, axis_type in zip(self.all_axes, self.mesh.axis_types, strict=True)
            if axis_type == AxisType.Explicit
        }
        if explicit_axes:
            # Along an explicit axis, JAX moves an operand only when it is told to.
            args = tuple(
                jax.reshard(arg, NamedSharding(self.mesh, _restricted(spec, explicit_axes)))
                for arg, spec in zip(args, in_specs, strict=True)
            )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )(*args)


def _restricted(spec: P, axes: set[str]) -> P:
    """Returns `spec` without the mesh axes that are not in `axes`."""
    parts = []
    for part in spec:
        names = (part,) if isinstance(part, str) else part
        kept = () if names is None else tuple(name for name in names if name in axes)
        parts.append(kept if kept else None)
    return P(*parts)
