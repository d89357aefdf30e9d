"""A trained ranking model, rebuilt from its settings and weights alone.

It needs no trainer and no embedding engine: NumPy looks up the tables' rows, and the network runs
under `jax.jit`.
"""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import jax
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.trees import by_name
from oarlock._base.types import HostArray, PyTree
from oarlock.data.cells import Cells, Chunk, Floats, count_rows
from oarlock.data.in_memory import TableLike, as_chunk, is_stream
from oarlock.models.activations import softmax
from oarlock.models.heads import Head, JointHead
from oarlock.models.ranking.architecture import Architecture
from oarlock.models.ranking.layout import Layout, pool
from oarlock.models.ranking.network import Network
from oarlock.models.schema import (
    ITEM_WEIGHTS,
    POSITIONS,
    Coverage,
    Encoded,
    Schema,
    ValueAudit,
    schema_from_json,
    schema_to_json,
)
from oarlock.runtime.batching import LARGEST, by_chunks
from oarlock.storage import exports
from oarlock.storage.exports import Export, Rows

#: The limit on the size of the network's inputs for one batch.
_MAX_BATCH_NUMBERS = 2**24
#: The key of a batch under which the looked-up rows are, by stack.
_VECTORS = "vectors"

#: One result from a model of one label, and a dict of them by label from a model of several.
PerLabel: TypeAlias = Any


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ReadyModel:
    """A model that `oarlock train` or `oarlock.fit` has trained, and that predicts from raw values.

    Attributes:
        schema: How it encodes rows, and its head.
        architecture: The settings that shape its weights.
        tables: The weights of its tables, by the name of their stack.
        network: Its dense part.
    """

    schema: Schema
    architecture: Architecture
    tables: Mapping[str, Rows]
    network: Network
    #: The problems that `predict` has told of, so that a server mentions each only once.
    _reported: set[tuple[str, str]] = dataclasses.field(default_factory=set, kw_only=True)
    #: In a copy `for_server`: what counts the rows, and the copy's own compiled function.
    _coverage: Coverage | None = dataclasses.field(default=None, kw_only=True)
    _own_mean: Callable[..., jax.Array] | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def from_weights(
        cls,
        schema: Schema,
        architecture: Architecture,
        tables: Mapping[str, Rows],
        params: Mapping[str, HostArray],
    ) -> Self:
        """Builds a model from the network's arrays, under the names that they are stored by.

        Raises:
            ValueError: If an array is missing or has the wrong shape. The message is a clause.
        """
        template = architecture.network_shapes(schema)
        param_shapes = {name: leaf.shape for name, leaf in by_name({"params": template}).items()}
        actual = {name: array.shape for name, array in params.items()}
        actual |= {name: rows.values.shape for name, rows in tables.items()}
        if actual != param_shapes | architecture.layout(schema).stack_shapes:
            raise ValueError("its weights do not have the shapes that its settings and schema give")
        leaves = [jax.device_put(np.array(params[name])) for name in param_shapes]
        network = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return cls(schema, architecture, tables, network)

    @classmethod
    def from_export(cls, export: Export) -> Self:
        """Builds the model that `export` has written. The tables stay memory-mapped."""
        description = export.description
        architecture = Architecture(**description["model"])
        schema = schema_from_json(description["schema"], description["format_version"])
        tables = {name: export.table(name) for name in architecture.layout(schema).stack_shapes}
        return cls.from_weights(schema, architecture, tables, export.params())

    @functools.cached_property
    def layout(self) -> Layout:
        return self.architecture.layout(self.schema)

    @property
    def labels(self) -> list[str]:
        """The names of the columns that it predicts."""
        return self.schema.head.columns

    @property
    def classes(self) -> PerLabel:
        """The classes in the label's own type, in the order of `probabilities`.

        A model of a quantity has none. A model of several labels has a dict of them by label.
        """
        return self._per_label({head.column: head.class_values for head in self.schema.head.parts})

    def predict(self, rows: TableLike) -> PerLabel:
        """Predicts the label of each row.

        Values are read as a file's would be, and None is a missing one. New or unreadable values
        are reported on standard error, once for each column.

        Args:
            rows: One dict of raw values, a list of those, a dict of columns, an Arrow, pandas or
                Polars table, or anything with Arrow's C stream, which is read a batch at a time.
                Columns that the model does not read are ignored. In a dict of columns, a single
                value counts for every row.

        Returns:
            An array of shape [rows]. It has the probability of the positive class if there are two
            classes, the likeliest class if there are more, and otherwise the quantity. A model of
            several labels gives a dict of such arrays by label.

        Raises:
            TypeError: If `rows` or its cells are of another kind.
            ValueError: If a column of the model is absent, or if the columns differ in length.
        """
        parts = self.outputs_by_head(rows)
        return self._per_label({head.column: head.predict(outputs) for head, outputs in parts})

    def probabilities(self, rows: TableLike) -> PerLabel:
        """Predicts the probability of each class.

        Args:
            rows: As for `predict`.

        Returns:
            An array of shape [rows, classes], in the order of `classes`. A model of several labels
            gives a dict of such arrays, for the labels that have classes.

        Raises:
            ValueError: If the model predicts a quantity, and as for `predict`.
        """
        if not any(head.is_classification for head in self.schema.head.parts):
            raise ValueError("This model predicts a quantity, which has no probabilities.")
        parts = [(head, x) for head, x in self.outputs_by_head(rows) if head.is_classification]
        return self._per_label({head.column: softmax(head.class_logits(x)) for head, x in parts})

    def outputs_by_head(self, rows: TableLike) -> list[tuple[Head, Floats]]:
        """Returns the head of each label, with its outputs for rows as `predict` takes them."""
        return self.schema.head.outputs_by_head(self._outputs_for(rows))

    def export(self, out: str | os.PathLike[str], *, int8: bool = False) -> None:
        """Writes the model for `oarlock.serving.load`, and for the commands that take a run.

        Args:
            out: A new or empty folder, on a disk or in an object store.
            int8: Whether to store the tables in 8 bits, with a scale for each row.

        Raises:
            ValueError: If `out` is in use, or if a weight is not finite.
        """
        params = by_name({"params": self.network})
        structure = jax.tree.structure(self.network)

        def program(given: dict[str, jax.Array], batch: dict[str, PyTree]) -> jax.Array:
            network = jax.tree.unflatten(structure, [given[name] for name in params])
            return _ensemble_mean(network, batch) + self._downsampling_correction

        empty_row = dict.fromkeys(self.schema.columns, Cells.from_list([None]))
        example = self._look_up(self.schema.encode(empty_row), np.zeros(1, np.intp))
        description = {
            "model": dataclasses.asdict(self.architecture),
            "schema": schema_to_json(self.schema),
        }
        tables = {name: rows.in_memory() for name, rows in self.tables.items()}
        if int8:
            tables = {name: rows.as_int8() for name, rows in tables.items()}
        exports.write(out, description, tables, params, exports.lowered(program, params, example))

    def for_server(self, coverage: Coverage) -> Self:
        """Returns a copy that counts unusable values in `coverage`, and does not report them.

        Its compiled programs are freed with it. Those that models share last as long as the
        process, and each new version of a model would add to them.
        """
        mean = jax.jit(functools.partial(_ensemble_mean.__wrapped__))  # type: ignore[attr-defined]
        return dataclasses.replace(self, _coverage=coverage, _own_mean=mean)

    def outputs(self, encoded: Encoded, min_batch_size: int = 1) -> Floats:
        """Returns the ensemble's mean outputs, of shape [rows, outputs], for the head."""

        def run(rows: NDArray[np.intp]) -> jax.Array:
            return (self._own_mean or _ensemble_mean)(self.network, self._look_up(encoded, rows))

        outputs = by_chunks(run, len(encoded[POSITIONS]), min_batch_size, self._max_batch_size)
        return outputs + self._downsampling_correction

    def member_outputs(self, encoded: Encoded) -> Floats:
        """Returns [rows, members, outputs], without the correction for dropped negative rows."""

        def run(rows: NDArray[np.intp]) -> jax.Array:
            return _each_member(self.network, self._look_up(encoded, rows))

        return by_chunks(run, len(encoded[POSITIONS]), LARGEST, self._max_batch_size)

    @functools.cached_property
    def _max_batch_size(self) -> int:
        """A short batch is filled up, so a very wide model would take gigabytes for one row."""
        schema = self.schema
        num_vectors = sum(schema.id_widths) + len(schema.crosses) + len(schema.numeric)
        width = max(rows.values.shape[1] for rows in self.tables.values())
        numbers = num_vectors * width + len(schema.numeric) * schema.model_constants.pieces
        return _MAX_BATCH_NUMBERS // numbers

    @property
    def _downsampling_correction(self) -> float:
        """Dropping negative rows has raised the odds by the inverse of the share that was kept."""
        return math.log(self.architecture.negative_rate)

    def _per_label(self, results: Mapping[str, object]) -> PerLabel:
        return results if isinstance(self.schema.head, JointHead) else results[self.labels[0]]

    def _outputs_for(self, rows: TableLike) -> Floats:
        if is_stream(rows):
            with pa.RecordBatchReader.from_stream(rows) as batches:
                # The empty table has its columns checked too, and gives the shape.
                parts = itertools.chain([batches.schema.empty_table()], batches)
                return np.concatenate([self._outputs_for(part) for part in parts], dtype=np.float32)
        schema = self.schema
        chunk = self._as_chunk(rows)
        if not count_rows(chunk):
            return np.zeros((0, self.schema.head.num_outputs))
        chunk = schema.joined(chunk)
        encoded = schema.encode(chunk)
        if self._coverage is None:
            audit = ValueAudit(self.schema)
            audit.add(chunk, encoded)
            audit.report(self._reported)
        else:
            self._coverage.add(chunk, encoded)
        return self.outputs(encoded)

    def _as_chunk(self, rows: TableLike) -> Chunk:
        schema = self.schema
        return as_chunk(rows, schema.request_columns, schema.list_columns, schema.notations)

    def _look_up(self, encoded: Encoded, rows: NDArray[np.intp]) -> dict[str, PyTree]:
        """Returns the network's batch for some of the encoded rows."""
        chosen = {name: values[rows] for name, values in encoded.items()}
        ids = self.layout.stacked_ids(chosen)
        vectors = {stack: self.tables[stack].take(ids[stack]) for stack in ids}
        return {_VECTORS: vectors, ITEM_WEIGHTS: chosen[ITEM_WEIGHTS], POSITIONS: chosen[POSITIONS]}


@jax.jit
def _ensemble_mean(network: Network, batch: Mapping[str, PyTree]) -> jax.Array:
    return _apply(network, batch).mean(1)


@jax.jit
def _each_member(network: Network, batch: Mapping[str, PyTree]) -> jax.Array:
    return _apply(network, batch)


def _apply(network: Network, batch: Mapping[str, PyTree]) -> jax.Array:
    pooled = pool(network.spec.inputs, batch[_VECTORS], batch[ITEM_WEIGHTS])
    return network.from_stacked(pooled, batch[POSITIONS])
