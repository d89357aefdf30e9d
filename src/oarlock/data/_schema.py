"""Decides how each column is used, and encodes tables the same way ever after."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
from numpy.typing import NDArray

from oarlock.data._labels import Label
from oarlock.data._views import UNKNOWN, Category, Number, matching, non_numbers

Use: TypeAlias = Literal["category", "number", "both", "ignore"]

#: A column is numeric if no more than this share of its values are stray words.
_STRAY_SHARE = 0.1
#: Such as 1,076 or 2,5 or $12 or 40% or 3 kg.
_FORMATTED_NUMBER = r"^-?\p{Sc}? ?\d+([,\pZ]\d{3})*([.,]\d+)?(\pZ?[%\p{Sc}]|\pZ\pL{1,3})?$"


@dataclass(frozen=True)
class Decision:
    column: str
    use: Use
    detail: str


@dataclass(frozen=True)
class Schema:
    label: Label
    views: list[Category | Number]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(view.column for view in self.views))

    @functools.cached_property
    def first_rows(self) -> NDArray[np.int64]:
        """Where each view starts in a table that has them all, and where the last one ends."""
        return np.cumsum([0, *(view.rows for view in self.views)])

    def grown(self, table: pa.Table) -> "Schema":
        return Schema(self.label, [view.grown(table[view.column]) for view in self.views])

    def decisions(self, before: "Schema") -> list[Decision]:
        """How it uses each column, and what it has gained since `before`."""
        found: dict[str, dict[Use, str]] = {column: {} for column in self.columns}
        for view, old in zip(self.views, before.views, strict=True):
            new = f" ({view.rows - old.rows:,} new)" if view.rows > old.rows else ""
            found[view.column][view.kind] = view.size + new
        return [
            Decision(column, "both" if len(own) > 1 else next(iter(own)), ", ".join(own.values()))
            for column, own in found.items()
        ]

    def encode_lists(self, text: Mapping[str, Sequence[str | None]]) -> NDArray[np.int32]:
        """Like `encode`, without Arrow's cost for each call."""
        return np.array([view.encode_list(text[view.column]) for view in self.views], np.int32).T

    def encode(self, table: pa.Table) -> NDArray[np.int32]:
        """Ids of shape [rows, views]."""
        return np.stack([view.encode(table[view.column]) for view in self.views], axis=1)

    def surprises(self, table: pa.Table, ids: NDArray[np.int32]) -> list[str]:
        """Sentences on the values in `table` that the model cannot tell apart."""
        notes = []
        for view, encoded in zip(self.views, ids.T, strict=True):
            text = table[view.column]
            if isinstance(view, Number):
                odd, what = non_numbers(text), "not numbers, and count as missing"
            else:
                odd, what = text.filter(encoded == UNKNOWN).drop_null(), "new or rare"
            if len(odd):
                notes.append(f"{view.column!r}: {_count(odd, len(text))} are {what}.")
        return notes


SCHEMA = pydantic.TypeAdapter(Schema)


def infer(table: pa.Table, label: Label, uses: Mapping[str, Use]) -> tuple[Schema, list[Decision]]:
    """Fit a view or two to each of `table`'s columns; `uses` overrides the choice by column."""
    views: list[Category | Number] = []
    decisions = []
    for column in table.column_names:
        if column == label.column:
            continue
        text = table[column]
        use, remark = (uses[column], "") if column in uses else _choose(text)
        details = []
        if use in ("category", "both"):
            views.append(category := Category.fit(column, text))
            details.append(category.size)
        if use in ("number", "both"):
            views.append(number := Number.fit(column, text))
            details.append(number.size)
            if len(strays := non_numbers(text)):
                remark = f"{_count(strays, len(text))} are not numbers"
        if text.null_count and use != "ignore":
            details.append(f"{text.null_count:,} missing")
        decisions.append(Decision(column, use, ", ".join(filter(None, [*details, remark]))))
    if not views:
        reasons = "; ".join(f"{d.column!r}: {d.detail}" for d in decisions[:5])
        raise ValueError(f"No column besides the label can be learned from. {reasons}".strip())
    return Schema(label, views), decisions


def _choose(text: pa.ChunkedArray) -> tuple[Use, str]:
    present = len(text) - text.null_count
    if pc.count_distinct(text, mode="all").as_py() == 1:
        return "ignore", "always the same" if present else "always missing"
    repeats = pc.count_distinct(text).as_py() < present
    strays = non_numbers(text)
    # Past 15 digits an integer has no exact float, and is surely an id.
    if len(matching(text, r"^-?\d{16,}$")) or len(strays) > max(
        _STRAY_SHARE * present, present > 2
    ):
        remark = ""
        if len(strays) and len(matching(strays, _FORMATTED_NUMBER)) > len(strays) / 2:
            remark = f"{_count(strays, len(text))} are text because of separators or units"
        elif 0 < len(strays) < present / 2:
            remark = f"{_count(strays, len(text))} are not numbers"
        if not repeats and text.null_count < 2:
            return "ignore", ", ".join(filter(None, ["no value repeats", remark]))
        return "category", remark
    # An integer may be an id or a quantity. With both views, training decides.
    integers = len(matching(text, r"^[-+]?\d+$"))
    return "both" if repeats and integers == present - len(strays) else "number", ""


def _count(values: pa.ChunkedArray, total: int) -> str:
    return f"{len(values):,} of {total:,} values, such as {values[0].as_py()[:40]!r},"
