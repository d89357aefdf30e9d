"""Finds each column in encoded rows, to count its gaps and to shuffle it."""

import collections
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Cells
from oarlock.fitting.report._findings import Rates
from oarlock.models.ranking._design import CROSSES, VIEWS
from oarlock.models.schema._curves import Popularity
from oarlock.models.schema._declared import Declared
from oarlock.models.schema._schema import Schema
from oarlock.models.schema._views import UNKNOWN, Number

Records = NDArray[Any]


@dataclass
class _Parts:
    views: list[int] = field(default_factory=list)
    curves: list[int] = field(default_factory=list)


class Columns:
    """A declared feature that reads several columns counts as one, since its ids mix them."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._starts = np.cumsum([0, *(view.slots or 1 for view in schema.views)])
        self._parts: dict[str, _Parts] = collections.defaultdict(_Parts)
        names = [" and ".join(view.columns) for view in schema.views]
        for number, name in enumerate(names):
            self._parts[name].views.append(number)
        for number, curve in enumerate(schema.curves):
            name = names[curve.view] if isinstance(curve, Popularity) else curve.column
            self._parts[name].curves.append(number)
        self.names = list(self._parts)

    def rates(self, name: str, records: Records, are_counted: bool) -> Rates:
        """`are_counted` says that the vocabularies were made from rows that include these."""
        if name not in self._parts:
            return Rates()
        parts, schema = self._parts[name], self._schema
        found = [self._gaps(number, records, are_counted) for number in parts.views]
        missing, unknown = ([own[i] for own in found if own[i] is not None] for i in (0, 1))
        curves = [n for n in parts.curves if not isinstance(schema.curves[n], Popularity)]
        if curves:
            missing = [np.isnan(records["positions"][:, curves]).all(1)]
        if not parts.views:
            unknown = [np.zeros(len(records), bool)]
        is_missing = missing[0] if missing else False
        return Rates(
            float(np.mean(is_missing)) if missing else None,
            float(np.mean(np.any(unknown, 0) > is_missing)) if unknown else None,
        )

    def swapped(self, name: str, records: Records, others: Records) -> Records:
        """`records` as they would be encoded if they had this column's cells from `others`."""
        parts, schema, result = self._parts[name], self._schema, records.copy()
        for number in parts.views:
            self._slots(number, result)[:] = self._slots(number, others)
            if schema.views[number].slots:
                self._weights(number, result)[:] = self._weights(number, others)
        result["positions"][:, parts.curves] = others["positions"][:, parts.curves]
        moved = {*parts.views, *(len(schema.views) + number for number in parts.curves)}
        crosses = [n for n, c in enumerate(schema.crosses) if moved & {f for f, _ in c.factors}]
        if crosses:
            ids = [self._ids(number, result)[:, 0] for number in range(len(schema.views))]
            fields = schema.fields(ids, list(result["positions"].T))
            for number in crosses:
                own = schema.crosses[number].encode(fields)
                result[CROSSES][:, number] = own + schema.first_cross_rows[number]
        return result

    def _gaps(self, number: int, records: Records, are_counted: bool) -> tuple[Any, Any]:
        """Which rows are missing and which are unknown, or None if the view cannot tell."""
        view, ids = self._schema.views[number], self._ids(number, records)
        is_real = self._weights(number, records) != 0 if view.slots else np.ones(ids.shape, bool)
        if isinstance(view, Declared):
            own = view.declaration
            is_new = (is_real & (ids >= len(own.values or ()))).any(1)
            return ~is_real.any(1), is_new if own.oov_buckets else None
        is_unknown = (is_real & (ids == UNKNOWN)).any(1)
        if view.slots:
            return ~is_real.any(1), is_unknown
        missing = view.encode({view.column: Cells.listed([None])})[0]
        if missing != UNKNOWN or isinstance(view, Number):
            return ids[:, 0] == missing, is_unknown
        # Gaps were too few in training to get a row, so they share the one of new values.
        can_tell = are_counted or not is_unknown.any()
        return np.zeros(len(ids), bool) if can_tell else None, is_unknown

    def _slots(self, number: int, records: Records) -> NDArray[Any]:
        return records[VIEWS][:, self._starts[number] : self._starts[number + 1]]

    def _ids(self, number: int, records: Records) -> NDArray[Any]:
        return self._slots(number, records) - self._schema.first_rows[number]

    def _weights(self, number: int, records: Records) -> NDArray[Any]:
        start, stop = self._starts[number : number + 2] - self._schema.singles
        return records["weights"][:, start:stop]
