"""Serves the export of a `Trainer`, whose inputs are named by their paths in a batch."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from oarlock._base.bags import Bags
from oarlock._base.batches import IDS
from oarlock._base.types import HostArray, Json, PyTree
from oarlock.serving._custom import CustomModel
from oarlock.serving.http._json import decoded_bytes
from oarlock.serving.http._limits import check_values
from oarlock.serving.http._servable import (
    Column,
    Outputs,
    Query,
    Servable,
    TensorType,
    named_outputs,
)

#: The name of the input, if a batch is just one array.
_WHOLE_BATCH = "input"
#: After a feature's name, these name the weights of its ids, and how many of each list count.
_WEIGHTS = "/weights"
_LENGTHS = "/lengths"
#: By the kind of a table's keys, if it has any.
_ID_TYPES = {None: "int64", "signed": "int64", "unsigned": "uint64", "text": "str"}


class ServedCustomModel(Servable):
    """Every feature's ids are passed as Bags, since one id pools to its own vector.

    In a `Query`, a feature has a list for each of its bags, and so have its weights.
    """

    def __init__(self, model: CustomModel) -> None:
        self._model = model
        self.may_join = model._may_pad
        values, vectors, _ = model._input_types
        #: By feature's path, how one row's bags are arranged.
        self._bag_shapes: dict[str, tuple[int, ...]] = {}
        self.inputs = {}
        for name, path in model._id_paths.items():
            is_sequence = bool(model._features[name].max_sequence_length)
            shape = self._bag_shapes[path] = vectors[name].shape[1 : -1 - is_sequence]
            dtype = np.dtype(_ID_TYPES[model._kinds[name]])
            self.inputs[path] = TensorType(dtype, (*shape, *[-1] * is_sequence))
        for path in model._needed_paths:
            if path not in self._bag_shapes:
                dtype, shape = values[path].dtype, values[path].shape[1:]
                self.inputs[path or _WHOLE_BATCH] = TensorType(np.dtype(dtype), shape)
        self._is_one_array = model._needed_paths == [""]
        self.optional_inputs = [x + part for x in self._bag_shapes for part in (_WEIGHTS, _LENGTHS)]

    def predict(self, queries: Sequence[Query]) -> Outputs:
        batch: dict[str, PyTree] = {}
        for name in self.inputs:
            if name not in self._bag_shapes:
                batch[name] = np.concatenate([query.columns[name] for query in queries])
            elif name == IDS:
                batch[IDS] = self._joined_bags(name, queries)
            else:
                features = batch.setdefault(IDS, {})
                features[name.removeprefix(f"{IDS}/")] = self._joined_bags(name, queries)
        return named_outputs(
            self._model.predict(batch[_WHOLE_BATCH] if self._is_one_array else batch)
        )

    def _joined_bags(self, name: str, queries: Sequence[Query]) -> Bags:
        bags = [bag for query in queries for bag in query.columns[name]]
        ids = list(itertools.chain.from_iterable(bags))
        if not {int, str, bytes}.issuperset(map(type, ids)):
            raise ValueError(f"The ids in {name!r} must be integers, or text if they are keys.")
        lengths = np.array(list(map(len, bags)), np.int64).reshape(-1, *self._bag_shapes[name])
        if not any(name + _WEIGHTS in query.columns for query in queries):
            return Bags(ids, lengths)
        weights = []
        for query in queries:
            ones = ([1] * len(bag) for bag in query.columns[name])
            weights += list(itertools.chain.from_iterable(query.columns.get(name + _WEIGHTS, ones)))
        return Bags(ids, lengths, _as_numbers(name + _WEIGHTS, weights))

    def _checked(self, columns: Mapping[str, Column], rows: int) -> dict[str, Column]:
        checked: dict[str, Column] = {}
        for name, expected in self.inputs.items():
            if name in self._bag_shapes:
                checked |= self._checked_feature(name, columns, rows)
                continue
            array = _as_numbers(name, columns[name])
            if rows and array.shape[1:] != expected.shape:
                raise ValueError(
                    f"Each row of {name!r} must have shape {expected.shape}, got {array.shape[1:]}."
                )
            if len(array) < rows:
                check_values(name, rows * array.size)
                array = array.repeat(rows, 0)
            checked[name] = array
        return checked

    def _checked_feature(
        self, name: str, columns: Mapping[str, Column], rows: int
    ) -> dict[str, Column]:
        given = {
            key: _as_bags(key, columns[key], self._bag_shapes[name], rows)
            for key in (name, name + _WEIGHTS, name + _LENGTHS)
            if key in columns
        }
        lengths = given.pop(name + _LENGTHS, None)
        sizes = list(map(len, given[name]))
        if any(list(map(len, bags)) != sizes for bags in given.values()):
            raise ValueError(f"{name + _WEIGHTS!r} must have a weight for each id in {name!r}.")
        if lengths is None:
            return dict(given)
        for length, size in zip(lengths, sizes, strict=True):
            if list(map(type, length)) != [int] or not 0 <= length[0] <= size:
                raise ValueError(
                    f"{name + _LENGTHS!r} must have an integer for each list in {name!r}, from 0 "
                    "to the length of that list."
                )
        return {
            key: [bag[:length] for bag, (length,) in zip(bags, lengths, strict=True)]
            for key, bags in given.items()
        }

    def _blank_row(self) -> dict[str, Column]:
        return {
            name: np.zeros((1, *self._bag_shapes[name], 0))
            if name in self._bag_shapes
            else np.zeros((1, *expected.shape), expected.dtype)
            for name, expected in self.inputs.items()
        }


def _as_bags(name: str, column: Column, shape: tuple[int, ...], rows: int) -> list[list[Json]]:
    """Lists the bags of all rows. One id is a bag of one, and null is an empty bag."""
    cells = column if isinstance(column, list) else column.tolist()
    for size in shape:
        if not all(isinstance(cell, list) and len(cell) == size for cell in cells):
            raise ValueError(f"Each row of {name!r} must have shape {shape}.")
        cells = list(itertools.chain.from_iterable(cells))
    bags = [
        [decoded_bytes(name, item) for item in (cell if isinstance(cell, list) else [cell])]
        if cell is not None
        else []
        for cell in cells
    ]
    if len(column) >= rows:
        return bags
    check_values(name, rows * sum(map(len, bags)))
    return bags * rows


def _as_numbers(name: str, column: Column) -> HostArray:
    # As objects, text takes no more memory than it has. NumPy would pad all to the longest.
    array = np.array(column, object) if isinstance(column, list) else column
    if array.dtype != object:
        return array
    if not {int, float, bool}.issuperset(map(type, array.ravel())):
        raise ValueError(f"{name!r} must hold numbers, in rows of one shape.")
    return np.array(array.tolist())
