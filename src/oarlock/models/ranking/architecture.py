"""The settings that, with its schema, give a ready model's weights their shapes and meaning."""

from dataclasses import dataclass, field

import jax

from oarlock.models.ranking.families import FAMILIES
from oarlock.models.ranking.layout import Layout
from oarlock.models.ranking.network import Network, NetworkSpec
from oarlock.models.schema import Schema


@dataclass(frozen=True)
class Architecture:
    """An export stores these fields under their names.

    Attributes:
        name: A key of `FAMILIES`.
        dim: The width of a feature's vector, in a family that has vectors.
        hidden: The widths of the hidden layers.
        members: The size of the ensemble.
        negative_rate: The share of the negative rows that the training data kept.
        dims: The width for the ids of some columns, in place of `dim`.
        numeric_dim: The width for numeric features, if it is not `dim`.
    """

    name: str
    dim: int
    hidden: list[int]
    members: int = 1
    negative_rate: float = 1.0
    dims: dict[str, int] = field(default_factory=dict)
    numeric_dim: int | None = None

    def layout(self, schema: Schema) -> Layout:
        # Features that share a table have the width of the first.
        by_table: dict[str, int] = {}
        for feature, table in zip(schema.categorical, schema.table_names, strict=True):
            by_table.setdefault(table, self._used(self.dims.get(feature.columns[0])))
        dims = [by_table[table] for table in schema.table_names]
        return Layout(schema, dims, self._used(self.dim), self.members)

    def network_spec(self, schema: Schema) -> NetworkSpec:
        inputs = self.layout(schema).inputs
        stds = schema.prior_stds
        of_inputs = [stds[given.number] for given in inputs for _ in range(given.fields)]
        return NetworkSpec(
            family=self.name,
            hidden=tuple(self.hidden),
            members=self.members,
            outputs=schema.head.num_outputs,
            inputs=inputs,
            num_numeric=len(schema.numeric),
            numeric_dim=self._used(self.numeric_dim),
            prior_stds=(*of_inputs, *stds[len(schema.categorical) :]),
            constants=schema.model_constants,
        )

    def network_shapes(self, schema: Schema) -> Network:
        """Returns a network that has shapes in place of its weights."""
        return jax.eval_shape(lambda: Network(jax.random.key(0), self.network_spec(schema)))

    def _used(self, dim: int | None) -> int:
        """Returns the width that a setting comes to. A family may have no vectors."""
        if FAMILIES[self.name].interaction is None:
            return 0
        return self.dim if dim is None else dim
