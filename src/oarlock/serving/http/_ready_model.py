"""Serves a ready model, whose inputs are the raw columns that it was trained on."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from oarlock._base.types import Json
from oarlock.data.cells import SEPARATOR, Cells
from oarlock.data.in_memory import canonical_cells
from oarlock.data.notations import STANDARD
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.schema import Coverage, DeclaredFeature, NumericFeature
from oarlock.serving.http._json import decoded_bytes
from oarlock.serving.http._limits import check_values
from oarlock.serving.http._servable import (
    DEFAULT_SIGNATURE,
    PREDICTION,
    Column,
    Outputs,
    Query,
    Servable,
    TensorType,
    named_outputs,
)

PROBABILITIES = "probabilities"

_PLAIN_TYPES = {str, int, float, bool, bytes, type(None)}


class ServedReadyModel(Servable):
    """With over two classes, it has the output `PROBABILITIES` beside the likeliest class.

    With several labels, it has an output for each, under the label's name.
    """

    coverage: Coverage

    def __init__(self, model: ReadyModel) -> None:
        schema = model.schema
        self.coverage = Coverage(schema)
        self._model = model.for_server(self.coverage)
        self._has_one_label = len(model.labels) == 1
        self.classes = model.classes if self._has_one_label else []
        self.list_columns = set(schema.list_columns)
        numbers = {
            x.column for x in schema.numeric if isinstance(x, NumericFeature) and x.part is None
        }
        self.inputs = {
            name: TensorType(np.dtype(float if name in numbers else str))
            for name in schema.request_columns
        }
        self._takes_lists = set(schema.list_columns)
        for feature in schema.categorical:
            if isinstance(feature, DeclaredFeature) or feature.of_sets:
                self._takes_lists.update(feature.columns)

    @property
    def signatures(self) -> dict[str, list[str]]:
        if len(self.classes) <= 2:
            return super().signatures
        return {DEFAULT_SIGNATURE: [PREDICTION], PROBABILITIES: [PROBABILITIES]}

    def warm_up(self) -> None:
        super().warm_up()
        # A vocabulary has one index for a few values and one for many, each built on first use.
        self._model.predict(
            {name: Cells.from_arrow(Cells.from_list([None]).array) for name in self.inputs}
        )
        self.coverage.reset()

    def predict(self, queries: Sequence[Query]) -> Outputs:
        chunk = {name: self._joined(name, queries) for name in self.inputs}
        if not self._has_one_label:
            return self._model.predict(chunk)
        if len(self.classes) <= 2:
            return named_outputs(self._model.predict(chunk))
        probabilities = self._model.probabilities(chunk)
        likeliest = np.array(self.classes)[probabilities.argmax(1)]
        return {PREDICTION: likeliest, PROBABILITIES: probabilities}

    def _joined(self, name: str, queries: Sequence[Query]) -> Cells:
        """Reads a column of all queries. A cell that a query's rows share is read once."""
        parts = [query.columns[name] for query in queries]
        notation = self._model.schema.notations.get(name, STANDARD)
        cells = canonical_cells(name, list(itertools.chain.from_iterable(parts)), notation)
        if len(cells) == sum(query.rows for query in queries):
            return cells
        repeats = [query.rows // len(part) for query, part in zip(queries, parts, strict=True)]
        return Cells(cells.values, cells.codes.repeat(np.repeat(repeats, list(map(len, parts)))))

    def _checked(self, columns: Mapping[str, Column], rows: int) -> dict[str, Column]:
        checked: dict[str, Column] = {}
        for name, column in columns.items():
            cells = column if isinstance(column, list) else column.tolist()
            if not _PLAIN_TYPES.issuperset(map(type, cells)):
                cells = [self._checked_cell(name, cell) for cell in cells]
            if len(cells) < rows and name in self._takes_lists:
                check_values(name, rows * _count_items(cells[0]))
            checked[name] = cells
        return checked

    def _checked_cell(self, name: str, cell: Json) -> Json:
        if not isinstance(cell, list):
            return checked_value(name, cell)
        if name in self._takes_lists:
            return [checked_value(name, item) for item in cell]
        if len(cell) > 1:
            raise ValueError(
                f"Column {name!r} takes one value in each row, but has a list of {len(cell):,}. "
                "To score several values, send a row for each, or send columns."
            )
        return checked_value(name, cell[0]) if cell else None

    def _blank_row(self) -> dict[str, Column]:
        return {name: [None] for name in self.inputs}


def checked_value(name: str, value: Json) -> Json:
    value = decoded_bytes(name, value)
    if type(value) not in _PLAIN_TYPES:
        kind = "a list of lists" if isinstance(value, list) else "an object"
        raise ValueError(f"Column {name!r} has {kind}, and a cell is a value or a list of values.")
    return value


def _count_items(cell: Json) -> int:
    if isinstance(cell, str | bytes):
        return str(cell).count(SEPARATOR) + 1
    return len(cell) if isinstance(cell, list) else 1
