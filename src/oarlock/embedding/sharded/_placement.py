"""Says which shard holds each row and column of a stack."""

from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from oarlock._base.arithmetic import ceil_div
from oarlock.embedding._engine import TablePart
from oarlock.embedding._layout import assign_to_shards
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Table
from oarlock.embedding._stack import Stack

_Ids = TypeVar("_Ids", Array, NDArray[np.int64])


class TableLocation(NamedTuple):
    """Where a table's ids are. They are dealt out in turn to `stride` shards from `first_shard` on.

    Dealing keeps the shards equally busy when ids are numbered by frequency. A table that is not
    split by rows has a stride of 1. The fields may also be traced, or be arrays like the ids.
    """

    #: The row at which the table starts, in each shard that holds some of it.
    first_row: int
    first_shard: int
    stride: int

    def locate(self, ids: _Ids, num_shards: int) -> tuple[_Ids, _Ids]:
        """Returns the shard that holds each id, and its row in that shard."""
        shards = (self.first_shard + ids % self.stride) % num_shards
        return shards, self.first_row + ids // self.stride


class Placement:
    """The layout of one stack on a mesh. Every shard holds an array of the same shape.

    Attributes:
        mesh: The mesh.
        strategy: "replicated", "columns", or "rows", which also serves tables that lie whole on
            one shard.
        spec: How the array of all shards is split along its first axis.
        rows: The rows of one shard, with any padding.
        width: The columns of one shard, with any padding.
        locations: By table name, where its ids are.
    """

    def __init__(self, stack: Stack, mesh: TableMesh) -> None:
        self.mesh = mesh
        self.strategy = mesh.strategies[stack.name]
        self.spec = P() if self.strategy == "replicated" else P(mesh.axis)
        self.width = stack.dim
        if self.strategy == "columns":
            self.width = ceil_div(stack.dim, mesh.num_shards)
        if self.strategy == "rows":
            self.locations, self.rows = _place_by_rows(stack, mesh)
        else:
            self.locations = {
                table: TableLocation(first_row, first_shard=0, stride=1)
                for table, first_row in stack.first_rows.items()
            }
            self.rows = stack.rows

    def table_part(self, table: Table, shard: int) -> TablePart:
        """Says which part of a table a shard holds, and where."""
        first_row, first_shard, stride = self.locations[table.name]
        ids = range(table.rows)
        columns = range(table.dim)
        if self.strategy == "columns":
            columns = range(shard * self.width, min((shard + 1) * self.width, table.dim))
        elif self.strategy == "rows":
            first_id = (shard - first_shard) % self.mesh.num_shards
            ids = ids[first_id::stride] if first_id < stride else range(0)
        return TablePart(first_row, ids, columns)


def _place_by_rows(stack: Stack, mesh: TableMesh) -> tuple[dict[str, TableLocation], int]:
    """Returns each table's location, and the rows of the fullest shard.

    Tables that are split come first in every shard. Whole tables are then shared out below them.
    """
    num_shards = mesh.num_shards
    locations = {}
    split_rows = 0
    split = [table for table in stack.tables if mesh.shardings[table.name] == "rows"]
    for index, table in enumerate(split):
        # Each starts at another shard, so that the id 0 of all tables do not meet on one.
        locations[table.name] = TableLocation(split_rows, index % num_shards, stride=num_shards)
        split_rows += ceil_div(table.rows, num_shards)

    used_rows = [split_rows] * num_shards
    whole = [table for table in stack.tables if mesh.shardings[table.name] == "table"]
    shards = assign_to_shards([table.rows for table in whole], num_shards)
    for table, shard in sorted(zip(whole, shards, strict=True), key=lambda pair: -pair[0].rows):
        locations[table.name] = TableLocation(used_rows[shard], shard, stride=1)
        used_rows[shard] += table.rows
    return locations, max(used_rows)
