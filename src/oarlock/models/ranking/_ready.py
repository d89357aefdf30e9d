"""A ready ranking model, rebuilt from its settings and weights alone."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base.checks import tell
from oarlock._base.remote import Location
from oarlock._base.trees import by_name
from oarlock.data._cells import Cells, rows_in
from oarlock.data._values import as_chunk
from oarlock.models._heads import class_probabilities, probabilities
from oarlock.models.ranking._design import Design, ids_of
from oarlock.models.schema._labels import Class, Classes, Quantity, classes_of
from oarlock.models.schema._schema import SCHEMA, Encoded, Schema, stored_schema
from oarlock.models.schema._surprises import Surprises
from oarlock.runtime.batching import LARGEST, by_chunks
from oarlock.storage import exports
from oarlock.storage.exports import Export, Rows


@jax.jit
def _mean_of_members(network: Any, inputs: Mapping[str, Any]) -> jax.Array:
    return network(inputs).mean(1)


@jax.jit
def _each_member(network: Any, inputs: Mapping[str, Any]) -> jax.Array:
    return network(inputs)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ReadyModel:
    schema: Schema
    _design: Design
    _tables: Mapping[str, Rows]
    _dense: Any
    #: What has been said of rows in memory, so that a server says each thing once.
    _said: set[tuple[str, str]] = dataclasses.field(default_factory=set, kw_only=True)

    @classmethod
    def build(
        cls, schema: Schema, design: Design, tables: Mapping[str, Rows], params: Mapping[str, Any]
    ) -> Self:
        template = jax.eval_shape(lambda: design.network(jax.random.key(0), schema))
        shapes = {name: leaf.shape for name, leaf in by_name({"params": template}).items()}
        arrays = {**params, **{name: rows.values for name, rows in tables.items()}}
        if {name: x.shape for name, x in arrays.items()} != shapes | design.tables(schema):
            raise ValueError("its weights do not have the shapes that its settings and schema give")
        leaves = [jax.device_put(np.array(params[name])) for name in shapes]
        return cls(schema, design, tables, jax.tree.unflatten(jax.tree.structure(template), leaves))

    @classmethod
    def of(cls, export: Export) -> Self:
        design = Design(**export.description["model"])
        schema = stored_schema(export.description["schema"], export.description["format_version"])
        tables = {name: export.table(name) for name in design.tables(schema)}
        return cls.build(schema, design, tables, export.params())

    @property
    def classes(self) -> list[Class]:
        """In the label's own type, and in the order of `probabilities`. A quantity has none."""
        return classes_of(self.schema.label)

    def predict(self, rows: Any) -> NDArray[Any]:
        """Each row's probability of the positive class, its likeliest class, or its quantity.

        `rows` is one dict of raw values, a list of those, a dict of columns, or an Arrow, pandas
        or Polars table. Values are read as a file's would be, and None is a missing one. New or
        unreadable values are reported as a file's are, once for each column.
        """
        return self._predictions(self._outputs_for(rows))

    def probabilities(self, rows: Any) -> NDArray[np.float64]:
        """Of shape [rows, classes]."""
        if not self.classes:
            raise ValueError("This model predicts a quantity, which has no probabilities.")
        outputs = self._outputs_for(rows)
        return class_probabilities(
            np.c_[0 * outputs, outputs] if outputs.shape[1] == 1 else outputs
        )

    def _predictions(self, outputs: NDArray[Any]) -> NDArray[Any]:
        label = self.schema.label
        if isinstance(label, Classes):
            return np.array(self.classes)[outputs.argmax(1)]
        return (label.decode if isinstance(label, Quantity) else probabilities)(outputs[:, 0])

    def _outputs_for(self, rows: Any) -> NDArray[Any]:
        chunk = as_chunk(rows, self.schema.columns, self.schema.list_columns)
        if not rows_in(chunk):
            return np.zeros((0, self.schema.label.outputs))
        encoded, surprises = self.schema.encode(chunk), Surprises(self.schema)
        surprises.add(chunk, encoded)
        for subject, text in surprises.notes_by_subject():
            if subject not in self._said:
                self._said.add(subject)
                tell(text)
        return self._outputs(encoded)

    def _outputs(self, encoded: Encoded, smallest_batch: int = 1) -> NDArray[Any]:
        def run(rows: NDArray[np.intp]) -> jax.Array:
            return _mean_of_members(self._dense, self._inputs(encoded, rows))

        outputs = by_chunks(run, len(encoded["positions"]), smallest_batch)
        # Dropping negatives raised the odds by the inverse of the share that was kept.
        return outputs + math.log(self._design.negative_rate)

    def _member_outputs(self, encoded: Encoded) -> NDArray[Any]:
        """Of shape [rows, members, outputs], and for the rows as the training data had them."""

        def run(rows: NDArray[np.intp]) -> jax.Array:
            return _each_member(self._dense, self._inputs(encoded, rows))

        return by_chunks(run, len(encoded["positions"]), LARGEST)

    def _inputs(self, encoded: Encoded, rows: NDArray[np.intp]) -> dict[str, Any]:
        own = {name: values[rows] for name, values in encoded.items()}
        vectors = {name: self._tables[name].take(ids) for name, ids in ids_of(own).items()}
        return {"vectors": vectors, "weights": own["weights"], "positions": own["positions"]}

    def _export(self, path: Location, int8: bool) -> None:
        params, tree = by_name({"params": self._dense}), jax.tree.structure(self._dense)

        def outputs(given: dict[str, jax.Array], inputs: dict[str, Any]) -> jax.Array:
            network = jax.tree.unflatten(tree, [given[name] for name in params])
            return _mean_of_members(network, inputs) + math.log(self._design.negative_rate)

        empty = dict.fromkeys(self.schema.columns, Cells.listed([None]))
        example = self._inputs(self.schema.encode(empty), np.zeros(1, np.intp))
        description = {
            "model": dataclasses.asdict(self._design),
            "schema": SCHEMA.dump_python(self.schema, mode="json"),
        }
        tables = {name: rows.in_memory() for name, rows in self._tables.items()}
        tables = {name: rows.as_int8() if int8 else rows for name, rows in tables.items()}
        exports.write(path, description, tables, params, exports.lowered(outputs, params, example))
