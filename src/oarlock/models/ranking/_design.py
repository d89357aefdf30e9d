"""What gives a ready model's weights their shapes and their meaning, besides its schema."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from oarlock.models.ranking._network import Network, Shape
from oarlock.models.ranking._version_1 import Version1
from oarlock.models.schema._curves import PIECES
from oarlock.models.schema._schema import Encoded, Schema

#: The views share one table and the crosses another, so that nothing is done once per column.
VIEWS, CROSSES = "views", "crosses"


@dataclass(frozen=True)
class Design:
    name: str
    dim: int
    hidden: list[int]
    members: int = 1
    #: The share of the negative rows that the training data kept.
    negative_rate: float = 1.0

    def tables(self, schema: Schema) -> dict[str, tuple[int, int]]:
        """The shape of each."""
        outputs = schema.label.outputs
        shapes = {VIEWS: (int(schema.first_rows[-1]), self.members * (self._dim + outputs))}
        if schema.crosses:
            shapes[CROSSES] = int(schema.first_cross_rows[-1]), self.members * outputs
        return shapes

    def network(self, key: Array, schema: Schema, base: Any = 0.0) -> Network | Version1:
        if schema.spreads is None:
            return Version1(key, len(schema.views), self.dim, self.hidden, base)
        return Network(key, self.shape(schema), base)

    def shape(self, schema: Schema) -> Shape:
        assert schema.spreads is not None
        spreads, views = schema.spreads, len(schema.views)
        return Shape(
            self.name,
            self._dim,
            tuple(self.hidden),
            self.members,
            schema.label.outputs,
            schema.singles,
            tuple(slots for _, slots in schema.bags),
            len(schema.curves),
            PIECES,
            (*spreads[: schema.singles], *(spreads[v] for v, _ in schema.bags), *spreads[views:]),
        )

    @property
    def _dim(self) -> int:
        return 0 if self.name == "linear" else self.dim


def ids_of(encoded: Encoded) -> dict[str, Any]:
    """By table. A model of numbers alone still looks up one row, which it leaves unused."""
    views, crosses = encoded[VIEWS], encoded[CROSSES]
    views = views if views.shape[1] else views.sum(1, views.dtype, keepdims=True)
    return {VIEWS: views, CROSSES: crosses} if crosses.shape[1] else {VIEWS: views}
