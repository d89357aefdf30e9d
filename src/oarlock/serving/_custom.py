"""Serves a user's own model: NumPy looks up the tables, and the exported program does the rest."""

from collections.abc import Mapping

import jax
import numpy as np

from oarlock._base import batches
from oarlock._base.checks import suggest
from oarlock._base.keys import Kind
from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import Feature, Keys, Quantization, Table
from oarlock.embedding.exported import dense_inputs
from oarlock.runtime.batching import by_chunks
from oarlock.storage.exports import Export, Rows


class CustomModel:
    """The `Predictor` for what `Trainer.export` has written."""

    def __init__(self, export: Export) -> None:
        self._features: dict[str, Feature] = {}
        self._tables: dict[str, Rows] = {}
        #: By feature, where in a batch its ids are.
        self._id_paths: dict[str, str] = {}
        #: By feature, the kind of its table's keys, if that has any.
        self._kinds: dict[str, Kind | None] = {}
        for name, stored in export.description["features"].items():
            settings = dict(stored)
            self._id_paths[name] = settings.pop("path")
            table_name = settings.pop("table")
            self._kinds[name] = settings.pop("kind", None)
            if table_name not in self._tables:
                self._tables[table_name] = export.table(table_name)
            keys = None if self._tables[table_name].keys is None else Keys()
            rows, dim = self._tables[table_name].values.shape
            levels = settings.pop("quantization")
            quantization = None if levels is None else Quantization(**levels)
            table = Table(table_name, rows, dim, quantization=quantization, keys=keys)
            self._features[name] = Feature(table, **settings)
        self._needed_paths = [*export.description["inputs"], *self._id_paths.values()]
        # Before format version 3, an exported function had to treat its rows independently.
        self._may_pad = export.description.get("pad_batches", True)

        self._program = export.program()
        self._call = jax.jit(self._program.call)
        self._params = jax.device_put(jax.tree.map(np.array, export.params()))
        # The program takes the parameters and a tuple of dicts: the batch's arrays by path, and
        # then what `dense_inputs` gives.
        arguments, _ = jax.tree.unflatten(self._program.in_tree, self._program.in_avals)
        _, self._input_types = arguments

    def predict(self, rows: PyTree) -> PyTree:
        """Applies the exported function to a batch of any size.

        Args:
            rows: Shaped like a training batch. What the function does not read may be left out.

        Returns:
            The function's result as NumPy arrays, each with a first axis of rows.

        Raises:
            ValueError: If an input is absent, has another shape, or does not fit its type.
        """
        given = batches.by_path(rows)
        for path in self._needed_paths:
            if path not in given:
                raise ValueError(f"The rows have no {path!r}. {suggest(path, given)}")
        rows, count = batches.checked(rows, only=self._needed_paths)
        if not count:
            empty = [np.empty((0, *x.shape[1:]), x.dtype) for x in self._program.out_avals]
            return jax.tree.unflatten(self._program.out_tree, empty)
        leaves = batches.by_path(rows)
        if not self._may_pad:
            return jax.tree.map(np.asarray, self._run(leaves, count))
        return by_chunks(lambda chunk: self._run(batches.take(leaves, chunk), len(chunk)), count)

    def _run(self, leaves: Mapping[str, PyTree], count: int) -> PyTree:
        ids = {name: leaves[path] for name, path in self._id_paths.items()}
        looked_up = dense_inputs(ids, self._features, self._tables, self._kinds)
        groups: tuple[Mapping[str, PyTree], ...] = (leaves, *looked_up)
        inputs = []
        for types, values in zip(self._input_types, groups, strict=True):
            inputs.append(
                {name: _conform(name, values.get(name), types[name], count) for name in types}
            )
        return self._call(self._params, tuple(inputs))


def _conform(
    name: str, values: HostArray | None, expected: jax.core.ShapedArray, count: int
) -> HostArray:
    """Casts an input to the program's type. One that the program does not read becomes zeros."""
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
