"""Counts each column's missing and unknown values in the rows that a server scores."""

import collections

import numpy as np

from oarlock.data.cells import Cells, Chunk, Mask, count_rows
from oarlock.models.schema._categorical import UNKNOWN_ID, CategoricalFeature
from oarlock.models.schema._declared import DeclaredFeature
from oarlock.models.schema._numeric import NumericFeature
from oarlock.models.schema._schema import (
    CATEGORICAL,
    ITEM_WEIGHTS,
    POSITIONS,
    Encoded,
    IdFeature,
    Schema,
)


class Coverage:
    """Running counts of rows. Unlike `ValueAudit`, it keeps none of their text.

    A value is *unknown* if it is outside the column's vocabulary, or is no number or time where
    one is read. A list is unknown if one of its items is. A hashed value never is.

    Attributes:
        rows: How many rows have been counted.
        missing: By column, how many of them had no value.
        unknown: By column, how many had an unknown one.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.reset()
        # Every later day is new, and so is many a number that is also read as a category. For
        # such columns it only matters whether the value can be read.
        self._numbers = {
            feature.column: number
            for number, feature in enumerate(schema.numeric)
            if isinstance(feature, NumericFeature) and feature.part in (None, "time", 0)
        }
        self._vocabularies = [
            (feature, slice(end - width, end))
            for feature, width, end in zip(
                schema.categorical, schema.id_widths, np.cumsum(schema.id_widths), strict=True
            )
            if _has_vocabulary(feature) and feature.columns[0] not in self._numbers
        ]

    def reset(self) -> None:
        self.rows = 0
        self.missing = dict.fromkeys(self._schema.columns, 0)
        self.unknown = dict.fromkeys(self._schema.columns, 0)

    def add(self, chunk: Chunk, encoded: Encoded) -> None:
        """Counts some rows, given what the schema has encoded them as."""
        is_unknown = self._find_unknown(encoded)
        self.rows += count_rows(chunk)
        for column in self.missing:
            is_missing = _find_missing(chunk[column])
            if is_missing is not None:
                self.missing[column] += int(np.count_nonzero(is_missing))
                is_unknown[column] = is_unknown[column] & ~is_missing
            self.unknown[column] += int(np.count_nonzero(is_unknown[column]))

    def _find_unknown(self, encoded: Encoded) -> dict[str, Mask]:
        """Returns the rows that each column tells the model nothing in, missing ones included."""
        found: dict[str, Mask] = collections.defaultdict(lambda: np.zeros(1, bool))
        is_unreadable = np.isnan(encoded[POSITIONS])
        for column, number in self._numbers.items():
            found[column] = is_unreadable[:, number]
        ids = encoded[CATEGORICAL]
        is_item = np.ones(ids.shape, bool)
        is_item[:, self._schema.num_single :] = encoded[ITEM_WEIGHTS] != 0
        for feature, span in self._vocabularies:
            if isinstance(feature, DeclaredFeature):
                is_outside = ids[:, span] >= len(feature.declaration.values or ())
            else:
                is_outside = ids[:, span] == UNKNOWN_ID
            column = feature.columns[0]
            found[column] = found[column] | (is_outside & is_item[:, span]).any(1)
        return found


def _has_vocabulary(feature: IdFeature) -> bool:
    if isinstance(feature, CategoricalFeature):
        return not feature.part and not feature.buckets
    return bool(feature.declaration.oov_buckets)


def _find_missing(cells: Cells) -> Mask | None:
    """Returns None where it is quick to see that no row is missing."""
    if isinstance(cells.values, list):
        if all(cells.values):
            return None
        return np.array([value is None for value in cells.values])[cells.codes]
    return ~cells.filled_rows()
