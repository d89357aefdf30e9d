"""Gives a ready model's features to the embedding engine: their `Table`s, and their ids."""

from dataclasses import dataclass
from typing import TypeAlias

import jax
import numpy as np

from oarlock._base.types import HostArray
from oarlock.embedding import Bags, Feature, Table
from oarlock.models.ranking.layout import Layout, Place
from oarlock.models.schema import CATEGORICAL, CROSSES, ITEM_WEIGHTS, UNUSED_TABLE, Encoded
from oarlock.optim import Optimizer

FeatureIds: TypeAlias = dict[str, HostArray | Bags]

_INITIALIZER = jax.nn.initializers.normal(0.01)


@dataclass(frozen=True)
class Tables:
    """The tables of one model in training.

    Attributes:
        layout: The model's.
        are_stacked: Whether each stack is one `Table`, as it is in a run of format version 2.
    """

    layout: Layout
    are_stacked: bool

    def features(self, optimizer: Optimizer) -> dict[str, Feature]:
        """Returns a feature for each of the schema's categorical ones, and one for all crosses."""
        shapes = self.layout.stack_shapes if self.are_stacked else self.layout.table_shapes
        tables = {
            name: Table(name, rows, width, optimizer, initializer=_INITIALIZER)
            for name, (rows, width) in shapes.items()
        }
        # A list's weights are in its ids, so its rows only have to be added up.
        return {
            feature: Feature(tables[self._place(table).stack], "sum")
            for feature, table in self._table_by_feature().items()
        }

    def ids(self, encoded: Encoded) -> FeatureIds:
        """Returns each feature's ids in some rows. Lists lose the padding that records have."""
        # One transposition gives every feature contiguous ids.
        columns = np.ascontiguousarray(encoded[CATEGORICAL].T)
        ids: FeatureIds = {}
        for given in self.layout.inputs:
            own = columns[given.ids.start : given.ids.stop]
            if self.are_stacked:
                own = own + self._place(given.table).rows.start
            if given.weights is None:
                ids[given.name] = own[0]
                continue
            weights = encoded[ITEM_WEIGHTS][:, given.weights.start : given.weights.stop]
            is_item = weights != 0
            # Each position of a sequence is a bag of its own, with one id or none.
            lengths = is_item.astype(np.int32) if given.fields > 1 else is_item.sum(1)
            ids[given.name] = Bags(own.T[is_item], lengths, weights[is_item])
        if not self.layout.inputs:
            ids[UNUSED_TABLE] = np.zeros(len(encoded[CATEGORICAL]), np.int32)
        if CROSSES in self.layout.places:
            ids[CROSSES] = encoded[CROSSES]
        return ids

    def _table_by_feature(self) -> dict[str, str]:
        tables = {given.name: given.table for given in self.layout.inputs}
        return tables | {name: name for name in self.layout.places if name not in tables}

    def _place(self, table: str) -> Place:
        """Returns the `Table` that has a table's rows, and where they are in it."""
        stack, rows = self.layout.places[table]
        return Place(stack, rows) if self.are_stacked else Place(table, slice(0, None))
