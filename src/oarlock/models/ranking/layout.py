"""Where a ready model's categorical features have their rows, in training and once it is trained.

In training each feature has a `Table` of its own, which the planner places. A trained model keeps
the tables of one width in one array, a *stack*, so that a request costs one gather for all of them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._base.types import HostArray
from oarlock.models.schema import CATEGORICAL, CROSSES, DeclaredFeature, Encoded, Schema

#: The name of the stack whose vectors have the model's `dim`. The others add their width to it.
MAIN_STACK = "views"


class Input(NamedTuple):
    """How one categorical feature reaches the network.

    Attributes:
        number: Its position in the schema.
        name: It is distinct among the model's features.
        table: The name of its table.
        stack: The name of the stack that has that table.
        dim: The width of its vectors.
        ids: Its columns of `encoded[CATEGORICAL]`.
        weights: If it is a list, its columns of `encoded[ITEM_WEIGHTS]`.
        fields: How many vectors it gives. Only a sequence has more than one.
    """

    number: int
    name: str
    table: str
    stack: str
    dim: int
    ids: range
    weights: range | None
    fields: int


class Place(NamedTuple):
    """Where a table lies in its stack."""

    stack: str
    rows: slice


class Layout:
    """The tables of one model.

    Args:
        schema: The model's.
        dims: The width of each categorical feature's vectors.
        main_dim: The model's `dim`.
        members: The size of the ensemble.

    Attributes:
        inputs: The categorical features, stack by stack.
        places: By table.
        stack_shapes: The rows and the width of each stack. A cross has no vector.
    """

    def __init__(self, schema: Schema, dims: Sequence[int], main_dim: int, members: int) -> None:
        inputs = _inputs_of(schema, dims, main_dim)
        stacks = list(dict.fromkeys(given.stack for given in inputs))
        self.inputs = tuple(sorted(inputs, key=lambda given: stacks.index(given.stack)))

        homes = {given.table: (given.stack, given.dim) for given in inputs} | {
            CROSSES: (CROSSES, 0)
        }
        self.places: dict[str, Place] = {}
        self.stack_shapes: dict[str, tuple[int, int]] = {}
        for table, rows in schema.table_sizes.items():
            stack, dim = homes.get(table, (MAIN_STACK, main_dim))
            start, _ = self.stack_shapes.get(stack, (0, 0))
            self.places[table] = Place(stack, slice(start, start + rows))
            self.stack_shapes[stack] = start + rows, members * (dim + schema.head.num_outputs)

        #: By stack, its columns of the encoded ids, and the first row of each one's table.
        self._id_columns: dict[str, tuple[HostArray, HostArray]] = {}
        for stack in stacks:
            own = [given for given in inputs if given.stack == stack]
            columns = np.concatenate([given.ids for given in own])
            starts = [self.places[given.table].rows.start for given in own for _ in given.ids]
            self._id_columns[stack] = columns, np.array(starts, np.int32)

    @property
    def table_shapes(self) -> dict[str, tuple[int, int]]:
        return {
            table: (rows.stop - rows.start, self.stack_shapes[stack][1])
            for table, (stack, rows) in self.places.items()
        }

    def stacked(self, tables: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """Joins the weights of all tables into stacks."""
        return {
            stack: np.concatenate(
                [tables[name] for name, place in self.places.items() if place.stack == stack]
            )
            for stack in self.stack_shapes
        }

    def stacked_ids(self, encoded: Encoded) -> dict[str, HostArray]:
        """Returns the rows to look up in each stack, of shape [rows of data, ids]."""
        ids = {
            stack: encoded[CATEGORICAL][:, columns] + starts
            for stack, (columns, starts) in self._id_columns.items()
        }
        if CROSSES in self.stack_shapes:
            ids[CROSSES] = encoded[CROSSES]
        return ids


def pool(inputs: Sequence[Input], rows: Mapping[str, Array], weights: Array) -> dict[str, Array]:
    """Adds up the items of lists, which the embedding does in training.

    Args:
        inputs: Those of a `Layout`.
        rows: By stack, the rows of its `stacked_ids`, of shape [batch, ids, width].
        weights: `encoded[ITEM_WEIGHTS]`.

    Returns:
        By stack, an array of shape [batch, fields, width].
    """
    pooled = dict(rows)
    for stack in dict.fromkeys(given.stack for given in inputs if given.weights is not None):
        own = [given for given in inputs if given.stack == stack]
        # The single-valued features come first.
        start = sum(given.weights is None for given in own)
        parts = [rows[stack][:, :start]]
        for given in own[start:]:
            assert given.weights is not None
            items = rows[stack][:, start : start + len(given.ids)]
            items *= weights[:, given.weights.start : given.weights.stop, None]
            parts.append(items if given.fields > 1 else items.sum(1, keepdims=True))
            start += len(given.ids)
        pooled[stack] = jnp.concatenate(parts, axis=1)
    return pooled


def _inputs_of(schema: Schema, dims: Sequence[int], main_dim: int) -> list[Input]:
    inputs = []
    start = 0
    for number, (feature, dim) in enumerate(zip(schema.categorical, dims, strict=True)):
        ids = range(start, start + schema.id_widths[number])
        start = ids.stop
        weights = None
        if feature.max_items:
            weights = range(ids.start - schema.num_single, ids.stop - schema.num_single)
        is_sequence = isinstance(feature, DeclaredFeature) and feature.is_sequence
        inputs.append(
            Input(
                number,
                schema.feature_names[number],
                schema.table_names[number],
                stack=MAIN_STACK if dim == main_dim else f"{MAIN_STACK}_{dim}",
                dim=dim,
                ids=ids,
                weights=weights,
                fields=len(ids) if is_sequence else 1,
            )
        )
    return inputs
