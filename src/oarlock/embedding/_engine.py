"""The boundary between an `Embedding` and the devices that hold one of its stacks.

`LocalEngine` keeps a stack on one device, and `sharded.ShardedEngine` splits it over a mesh. The
two share no code but the kernels, and nothing above them knows which it has. A stack of tables with
keys has a `keyed.KeyedEngine`, which packs and looks up as these do, but has other arrays.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from oarlock._base.types import HostArray, PyTree
from oarlock.embedding._gradients import GradientBatch
from oarlock.embedding._specs import Table
from oarlock.embedding.kernels import Context, Segment, Storage
from oarlock.embedding.kernels.row_access import StoredArray
from oarlock.embedding.prepare import Packer


class ShardLayout(NamedTuple):
    """How each array of a stack is split along its first axis into equal shards."""

    spec: jax.P
    num_shards: int
    #: The rows and columns of the weights that one shard holds, with any padding.
    rows: int
    width: int


class TablePart(NamedTuple):
    """The part of a table that one shard holds."""

    #: The row of the shard that holds `ids[0]`. The other ids follow in order.
    first_row: int
    ids: range
    columns: range


class Engine(Packer, Protocol):
    """Everything that is done to the arrays of one stack. It holds none of them.

    As a `Packer` it also has the `stack`, and packs a batch's ids. What it packs is a pytree of its
    own choice, which comes back to it as `packed`.
    """

    @property
    def shard_layout(self) -> ShardLayout:
        """How the stack's arrays are split."""

    def table_part(self, table: Table, shard: int) -> TablePart:
        """Says which part of a table a shard holds, and where."""

    def signature(self) -> tuple[object, ...]:
        """Returns a value that is equal for two engines that can use each other's arrays."""

    def lookup(
        self,
        segments: tuple[Segment, ...],
        shapes: tuple[tuple[int, ...], ...],
        storage: Storage,
        context: Context,
        packed: PyTree,
    ) -> tuple[list[Array], Array]:
        """Returns each segment's float32 [*shape, dim] vectors, and a fence that waits for them."""

    def update(
        self, storage: Storage, context: Context, batches: Sequence[GradientBatch]
    ) -> Storage:
        """Takes one optimizer step with the summed gradients of any number of micro-batches."""

    def squared_gradient_norm(self, batches: Sequence[GradientBatch]) -> Array:
        """Returns the sum of the squares of the gradient that `update` would apply."""

    def ids_read(self, packed: PyTree, table: Table) -> NDArray[np.integer]:
        """Lists the distinct ids of a table that packed batches read, from arrays on the host."""

    def allocate(self, value: np.generic, row_shape: tuple[int, ...]) -> StoredArray:
        """Makes an array full of `value`, in which each row of a shard has `row_shape`."""

    def initialize(self, weights: StoredArray, table: Table, seed: Array) -> StoredArray:
        """Writes a table's initial values into the stack's weights, which it consumes."""

    def write(
        self, array: StoredArray, table: Table, first_id: int, values: Array | HostArray
    ) -> StoredArray:
        """Writes a table's rows from `first_id` on into a stored array, which it consumes."""

    def read(
        self,
        storage: Storage,
        clock: Array | None,
        table: Table,
        ids: NDArray[np.int32] | None,
        *,
        slots: bool,
    ) -> PyTree:
        """Copies the weights, or the slots by name, of a table's `ids`, or of all rows for None."""
