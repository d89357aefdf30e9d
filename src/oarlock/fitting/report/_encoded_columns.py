"""Finds each column of the data in encoded rows, to count its gaps and to shuffle it.

The report works on encoded rows, since the raw ones are no longer on disk when training ends.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oarlock._base.types import HostArray
from oarlock.data.cells import Cells, Mask
from oarlock.data.record_store import Records
from oarlock.fitting.report._findings import Rates
from oarlock.models.schema import (
    CATEGORICAL,
    CROSSES,
    ITEM_WEIGHTS,
    POSITIONS,
    UNKNOWN_ID,
    DeclaredFeature,
    NumericFeature,
    Schema,
)


@dataclass
class _Features:
    """One column's features, by their positions in `Schema.categorical` and `Schema.numeric`."""

    categorical: list[int] = field(default_factory=list)
    numeric: list[int] = field(default_factory=list)


class _Gaps(NamedTuple):
    """Which rows are missing and which are unknown. None is for what a feature cannot tell."""

    is_missing: Mask | None
    is_unknown: Mask | None


class EncodedColumns:
    """The columns of a schema.

    Attributes:
        names: A declared feature that reads several columns counts as one, since its ids mix them.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._id_offsets = np.cumsum([0, *schema.id_widths])
        self._features: dict[str, _Features] = defaultdict(_Features)
        for number in range(len(schema.categorical)):
            self._features[schema.column_of(number)].categorical.append(number)
        for number in range(len(schema.numeric)):
            self._features[schema.column_of(len(schema.categorical) + number)].numeric.append(
                number
            )
        self.names = list(self._features)

    def rates(self, name: str, records: Records, were_counted: bool) -> Rates:
        """Measures a column. `were_counted` says that the vocabularies have seen these rows."""
        if name not in self._features:
            return Rates()
        features = self._features[name]
        gaps = [self._gaps(number, records, were_counted) for number in features.categorical]

        numbers = [
            n for n in features.numeric if isinstance(self._schema.numeric[n], NumericFeature)
        ]
        if numbers:
            is_missing = np.isnan(records[POSITIONS][:, numbers]).all(1)
        else:
            is_missing = next((x.is_missing for x in gaps if x.is_missing is not None), None)
        missing_rate = None if is_missing is None else float(np.mean(is_missing))

        if not gaps:
            return Rates(missing_rate, unknown=0.0)
        unknown_by_feature = [x.is_unknown for x in gaps if x.is_unknown is not None]
        if not unknown_by_feature:
            return Rates(missing_rate, unknown=None)
        is_unknown = np.any(unknown_by_feature, axis=0)
        if is_missing is not None:
            is_unknown &= ~is_missing
        return Rates(missing_rate, float(np.mean(is_unknown)))

    def swapped(self, name: str, records: Records, others: Records) -> Records:
        """Returns `records` as they would be encoded if they had this column from `others`."""
        schema = self._schema
        features = self._features[name]
        result = records.copy()
        for number in features.categorical:
            self._ids(number, result)[:] = self._ids(number, others)
            if schema.categorical[number].max_items:
                self._item_weights(number, result)[:] = self._item_weights(number, others)
        result[POSITIONS][:, features.numeric] = others[POSITIONS][:, features.numeric]

        moved = {*features.categorical, *(len(schema.categorical) + n for n in features.numeric)}
        affected_crosses = [
            number
            for number, cross in enumerate(schema.crosses)
            if any(factor.feature in moved for factor in cross.factors)
        ]
        if affected_crosses:
            ids = [self._ids(number, result)[:, 0] for number in range(len(schema.categorical))]
            levels = schema.discretize(ids, list(result[POSITIONS].T))
            for number in affected_crosses:
                cross_ids = schema.crosses[number].encode(levels)
                result[CROSSES][:, number] = schema.cross_offsets[number] + cross_ids
        return result

    def _gaps(self, number: int, records: Records, were_counted: bool) -> _Gaps:
        feature = self._schema.categorical[number]
        ids = self._ids(number, records)
        if isinstance(feature, DeclaredFeature):
            is_item = self._item_weights(number, records) != 0
            if not feature.declaration.oov_buckets:
                return _Gaps(~is_item.any(1), None)
            is_outside = ids >= len(feature.declaration.values or ())
            return _Gaps(~is_item.any(1), (is_item & is_outside).any(1))
        if feature.max_items:
            is_item = self._item_weights(number, records) != 0
            return _Gaps(~is_item.any(1), (is_item & (ids == UNKNOWN_ID)).any(1))

        is_unknown = ids[:, 0] == UNKNOWN_ID
        missing_id = feature.encode({feature.column: Cells.from_list([None])}).ids[0]
        if missing_id != UNKNOWN_ID:
            return _Gaps(ids[:, 0] == missing_id, is_unknown)
        # Gaps were too few in training to get a row, so they share the one of new values.
        has_no_gaps = were_counted or not is_unknown.any()
        return _Gaps(np.zeros(len(ids), bool) if has_no_gaps else None, is_unknown)

    def _ids(self, number: int, records: Records) -> HostArray:
        return records[CATEGORICAL][:, self._id_offsets[number] : self._id_offsets[number + 1]]

    def _item_weights(self, number: int, records: Records) -> HostArray:
        start, stop = self._id_offsets[number : number + 2] - self._schema.num_single
        return records[ITEM_WEIGHTS][:, start:stop]
