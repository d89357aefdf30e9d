"""Serves a recommender: a user, and perhaps that user's latest items, give a list of items."""

from collections.abc import Mapping, Sequence

import numpy as np

from oarlock._base.types import Json
from oarlock.data.cells import SEPARATOR
from oarlock.models.retrieval.events import as_cells
from oarlock.models.retrieval.model import POPULAR, Audience, Recommender
from oarlock.models.retrieval.ranking import NO_ITEM
from oarlock.serving.http._limits import check_values
from oarlock.serving.http._ready_model import checked_value
from oarlock.serving.http._servable import Column, Outputs, Query, Servable, TensorType

HISTORY = "history"
K = "k"
_DEFAULT_K = 10
_MAX_K = 1000


class ServedRecommender(Servable):
    """Its outputs are "items" as text and "scores", both [rows, k], and "popular"."""

    optional_inputs = (HISTORY, K)
    list_columns = (HISTORY,)
    # Requests differ in the length of their lists.
    may_join = False

    def __init__(self, model: Recommender) -> None:
        self._model = model
        self._user = model.columns.user
        self.inputs = {self._user: TensorType(np.dtype(str))}

    def warm_up(self) -> None:
        self._model.warm_up()
        super().warm_up()
        # Each request chooses the length of its lists.
        self.outputs = {
            name: TensorType(x.dtype, (-1,) * len(x.shape)) for name, x in self.outputs.items()
        }

    def predict(self, queries: Sequence[Query]) -> Outputs:
        model = self._model
        ((_, columns),) = queries
        items = as_cells(HISTORY, [item for history in columns[HISTORY] for item in history])
        audience = Audience(
            model.users.find(as_cells(self._user, columns[self._user])),
            model.numbered(items, np.array(list(map(len, columns[HISTORY])), int)),
        )
        parts = list(model.rank(audience, columns[K][0], None, include_seen=False))
        numbers = np.concatenate([part.lists.items for part in parts])
        names = model.items.text.take(np.maximum(numbers.ravel(), 0)).to_pylist()
        return {
            "items": np.where(numbers == NO_ITEM, "", np.array(names, str).reshape(numbers.shape)),
            "scores": np.nan_to_num(np.concatenate([part.lists.scores for part in parts])),
            POPULAR: np.concatenate([part.is_popular for part in parts]),
        }

    def _checked(self, columns: Mapping[str, Column], rows: int) -> dict[str, Column]:
        def cells(name: str, default: Json = None) -> list[Json]:
            column = columns.get(name, [default])
            return column if isinstance(column, list) else column.tolist()

        def for_each_row(values: list[Json]) -> list[Json]:
            return values if len(values) == rows else values * rows

        lengths = {_one_value(K, cell) for cell in cells(K)} - {None} or {_DEFAULT_K}
        if len(lengths) > 1:
            raise ValueError(f"{K!r} must be the same in all rows of a request.")
        k = lengths.pop()
        if type(k) is not int or not 1 <= k <= _MAX_K:
            raise ValueError(f"{K!r} must be a whole number from 1 to {_MAX_K:,}, got {k!r:.40}.")
        check_values(K, rows * k)
        histories = for_each_row(list(map(_items_of, cells(HISTORY))))
        check_values(HISTORY, sum(map(len, histories)))
        users = for_each_row([_one_value(self._user, cell) for cell in cells(self._user)])
        return {self._user: users, HISTORY: histories, K: [k]}

    def _blank_row(self) -> dict[str, Column]:
        # Looking these up builds the indexes of the users and the items.
        return {self._user: [""], HISTORY: [[""]]}


def _one_value(name: str, cell: Json) -> Json:
    if isinstance(cell, list) and len(cell) != 1:
        raise ValueError(f"Column {name!r} takes one value in each row, but has {len(cell):,}.")
    return checked_value(name, cell[0] if isinstance(cell, list) else cell)


def _items_of(cell: Json) -> list[Json]:
    if isinstance(cell, list):
        return [checked_value(HISTORY, item) for item in cell]
    value = checked_value(HISTORY, cell)
    value = value.decode() if isinstance(value, bytes) else value
    return list(value.split(SEPARATOR)) if isinstance(value, str) else [value]
