"""The ready ranking model, rebuilt from its settings and weights alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._trees import by_name
from oarlock.data._schema import SCHEMA, Schema
from oarlock.data._values import as_text
from oarlock.models._deepfm import DeepFM
from oarlock.models._heads import probabilities
from oarlock.serving import _format
from oarlock.serving._batching import by_chunks
from oarlock.serving._format import Export, Rows

#: The views share one table, so that nothing is compiled or called once per column.
TABLE = "views"
_logits = jax.jit(DeepFM.__call__)


@dataclasses.dataclass(frozen=True)
class ReadyModel:
    schema: Schema
    _table: Rows
    _dense: DeepFM

    @classmethod
    def build(
        cls, schema: Schema, dim: int, hidden: Sequence[int], table: Rows, params: Mapping[str, Any]
    ) -> Self:
        template = jax.eval_shape(lambda: DeepFM(jax.random.key(0), len(schema.views), dim, hidden))
        shapes = {name: leaf.shape for name, leaf in by_name({"params": template}).items()}
        found = {name: array.shape for name, array in params.items()}
        if (found, table.values.shape) != (shapes, (schema.first_rows[-1], dim + 1)):
            raise ValueError("its weights do not have the shapes that its settings and schema give")
        leaves = [jax.device_put(np.array(params[name])) for name in shapes]
        return cls(schema, table, jax.tree.unflatten(jax.tree.structure(template), leaves))

    @classmethod
    def of(cls, export: Export) -> Self:
        model, schema = export.description["model"], export.description["schema"]
        sizes = model["dim"], model["hidden"]
        return cls.build(
            SCHEMA.validate_python(schema), *sizes, export.table(TABLE), export.params()
        )

    def predict(self, rows: Any) -> NDArray[np.float64]:
        """Each row's probability of the positive class.

        `rows` is one dict of raw values, a list of those, a dict of columns, or an Arrow, pandas
        or Polars table. Values are read as a file's would be, and None is a missing one.
        """
        ids = self.schema.encode_lists(as_text(rows, self.schema.columns))
        return probabilities(self._logits(ids))

    def _logits(self, ids: NDArray[np.int32], smallest_batch: int = 1) -> NDArray[np.float32]:
        def run(chunk: NDArray[np.intp]) -> jax.Array:
            return _logits(self._dense, self._table.take(ids[chunk] + self.schema.first_rows[:-1]))

        return by_chunks(run, len(ids), smallest_batch) if len(ids) else np.zeros(0, np.float32)

    def _export(self, path: Path, int8: bool) -> None:
        params, tree = by_name({"params": self._dense}), jax.tree.structure(self._dense)

        def logits(given: dict[str, jax.Array], vectors: jax.Array) -> jax.Array:
            return jax.tree.unflatten(tree, [given[name] for name in params])(vectors)

        program = _format.lowered(
            logits, params, self._table.take(self.schema.first_rows[None, :-1])
        )
        hidden = [len(bias) for bias in self._dense.biases[:-1]]
        description = {
            "model": {"name": "deepfm", "dim": self._table.values.shape[1] - 1, "hidden": hidden},
            "schema": SCHEMA.dump_python(self.schema, mode="json"),
        }
        table = self._table.as_int8() if int8 else self._table
        _format.write(path, description, {TABLE: table}, params, program)
