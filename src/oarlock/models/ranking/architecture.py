"""The settings that, with its schema, give a ready model's weights their shapes and meaning."""

from dataclasses import dataclass

import jax
import numpy as np

from oarlock._base.types import HostArray
from oarlock.models.ranking.families import FAMILIES
from oarlock.models.ranking.network import Network, NetworkSpec
from oarlock.models.schema import CATEGORICAL, CROSSES, Encoded, Schema


@dataclass(frozen=True)
class Architecture:
    """An export stores these fields under their names.

    Attributes:
        name: A key of `FAMILIES`.
        dim: The width of a feature's vector, in a family that has vectors.
        hidden: The widths of the hidden layers.
        members: The size of the ensemble.
        negative_rate: The share of the negative rows that the training data kept.
    """

    name: str
    dim: int
    hidden: list[int]
    members: int = 1
    negative_rate: float = 1.0

    def table_shapes(self, schema: Schema) -> dict[str, tuple[int, int]]:
        """Returns each table's rows and width. A cross has linear weights but no vector."""
        outputs = schema.head.num_outputs
        member_widths = {CATEGORICAL: self._vector_dim + outputs, CROSSES: outputs}
        return {
            name: (rows, self.members * member_widths[name])
            for name, rows in schema.table_sizes.items()
        }

    def network_spec(self, schema: Schema) -> NetworkSpec:
        stds = schema.prior_stds
        of_bags = [stds[bag.feature] for bag in schema.bags]
        return NetworkSpec(
            family=self.name,
            dim=self._vector_dim,
            hidden=tuple(self.hidden),
            members=self.members,
            outputs=schema.head.num_outputs,
            num_single=schema.num_single,
            bag_sizes=tuple(bag.size for bag in schema.bags),
            num_numeric=len(schema.numeric),
            prior_stds=(*stds[: schema.num_single], *of_bags, *stds[len(schema.categorical) :]),
            constants=schema.model_constants,
        )

    def network_shapes(self, schema: Schema) -> Network:
        """Returns a network that has shapes in place of its weights."""
        return jax.eval_shape(lambda: Network(jax.random.key(0), self.network_spec(schema)))

    @property
    def _vector_dim(self) -> int:
        return 0 if FAMILIES[self.name].interaction is None else self.dim


def ids_by_table(encoded: Encoded) -> dict[str, HostArray]:
    """Returns the rows to look up in each of the model's tables."""
    ids = {CATEGORICAL: encoded[CATEGORICAL]}
    if not encoded[CATEGORICAL].shape[1]:
        # A model of numbers alone still looks up one row, which it leaves unused.
        ids[CATEGORICAL] = np.zeros((len(encoded[CATEGORICAL]), 1), np.int32)
    if encoded[CROSSES].shape[1]:
        ids[CROSSES] = encoded[CROSSES]
    return ids
