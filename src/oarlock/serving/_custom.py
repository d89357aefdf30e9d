"""A user's own model: lookups in NumPy, under the dense part's exported program."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base import batches
from oarlock._base.checks import suggest
from oarlock.embedding import Feature, Quantization, Table
from oarlock.embedding.exported import dense_inputs
from oarlock.runtime.batching import by_chunks
from oarlock.storage.exports import Export


class CustomModel:
    def __init__(self, export: Export) -> None:
        self._features, self._tables, self._paths = {}, {}, {}
        for name, settings in export.description["features"].items():
            table, levels = settings.pop("table"), settings.pop("quantization")
            self._tables[table], self._paths[name] = export.table(table), settings.pop("path")
            rows, dim = self._tables[table].values.shape
            spec = Table(table, rows, dim, quantization=levels and Quantization(**levels))
            self._features[name] = Feature(spec, **settings)
        program = export.program()
        self._call = jax.jit(program.call)
        self._params = jax.device_put(jax.tree.map(np.array, export.params()))
        (_, self._types), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
        self._needed = [*export.description["inputs"], *self._paths.values()]
        # Before format version 3, an exported function had to treat its rows independently.
        self._may_pad = export.description.get("pad_batches", True)
        self._results = program.out_tree, program.out_avals

    def predict(self, rows: Any) -> Any:
        """The exported function's result as NumPy arrays, for a batch of any size.

        `rows` is shaped like a training batch. What the function does not read may be left out.
        """
        leaves = batches.by_path(rows)
        if missing := [path for path in self._needed if path not in leaves]:
            raise ValueError(f"The rows have no {missing[0]!r}. {suggest(missing[0], leaves)}")
        rows, count = batches.checked(rows, only=self._needed)
        if not count:
            tree, types = self._results
            return jax.tree.unflatten(tree, [np.empty((0, *x.shape[1:]), x.dtype) for x in types])
        leaves = batches.by_path(rows)
        if not self._may_pad:
            return jax.tree.map(np.asarray, self._run(leaves, count))
        return by_chunks(lambda chunk: self._run(batches.take(leaves, chunk), len(chunk)), count)

    def _run(self, leaves: dict[str, Any], count: int) -> Any:
        def typed(name: str, expected: Any, values: NDArray[Any] | None) -> NDArray[Any]:
            shape = (count, *expected.shape[1:])
            if values is None:
                return np.zeros(shape, expected.dtype)
            if values.shape != shape:
                raise ValueError(
                    f"Each row of {name!r} must have shape {shape[1:]}, got {values.shape[1:]}."
                )
            result = values.astype(expected.dtype, copy=False)
            if result.dtype.kind in "biu" and result is not values and (result != values).any():
                raise ValueError(f"{name!r} has values that {expected.dtype} cannot hold.")
            return result

        ids = {name: leaves[path] for name, path in self._paths.items()}
        given = leaves, *dense_inputs(ids, self._features, self._tables)
        inputs = tuple(
            {name: typed(name, expected, values.get(name)) for name, expected in types.items()}
            for types, values in zip(self._types, given, strict=True)
        )
        return self._call(self._params, inputs)
