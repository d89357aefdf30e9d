"""How a model sees rows. It is stored with the model, and encodes them the same way ever after."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import numpy as np
import pydantic
from numpy.typing import NDArray

from oarlock.data._cells import Chunk, in_parallel, rows_in
from oarlock.models.schema._crosses import Cross
from oarlock.models.schema._curves import PIECES, Curve, Popularity
from oarlock.models.schema._declared import Declared
from oarlock.models.schema._labels import Label
from oarlock.models.schema._migration import upgraded
from oarlock.models.schema._views import UNKNOWN, Category, Number

View: TypeAlias = Annotated[Category | Number | Declared, pydantic.Field(discriminator="kind")]
#: Arrays with a first axis of rows; `Schema.encode` has the keys.
Encoded: TypeAlias = dict[str, NDArray[Any]]

_THREADED_ROWS = 4096


@dataclass(frozen=True)
class Schema:
    label: Label
    #: Those without slots come first.
    views: list[View]
    curves: list[Curve | Popularity] = field(default_factory=list)
    crosses: list[Cross] = field(default_factory=list)
    #: How far the effects of each view, curve and cross are spread. Format version 1 has none.
    spreads: list[float] | None = None
    #: How many columns the training files had, if they had no header.
    unnamed: int = 0
    #: What the training rows say without any column: the share of each class, or the mean encoded
    #: quantity. Format versions 1 and 2 have none.
    constant: list[float] | None = None

    @functools.cached_property
    def columns(self) -> list[str]:
        names = [name for view in self.views for name in view.columns]
        return list(dict.fromkeys(names + [c.column for c in self.curves if isinstance(c, Curve)]))

    @functools.cached_property
    def list_columns(self) -> list[str]:
        """Those whose cells may have several items."""
        names = [name for view in self.views if view.slots > 1 for name in view.columns]
        parts = [c for c in self.curves if isinstance(c, Curve) and isinstance(c.part, int)]
        return names + [curve.column for curve in parts if curve.part]

    @functools.cached_property
    def first_rows(self) -> NDArray[np.int64]:
        """Where each view starts in a table that has them all, and then where that ends."""
        starts: dict[object, int] = {}
        found, end = [], 0
        for number, view in enumerate(self.views):
            table = (isinstance(view, Declared) and view.declaration.table) or number
            if table not in starts:
                starts[table], end = end, end + view.rows
            found.append(starts[table])
        return np.array([*found, max(end, 1)])

    @functools.cached_property
    def first_cross_rows(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(cross.rows for cross in self.crosses)])

    @property
    def singles(self) -> int:
        return sum(not view.slots for view in self.views)

    @property
    def bags(self) -> list[tuple[int, int]]:
        """The view and the number of slots of each. A sequence is a bag for each of its places."""
        found = []
        for number, view in enumerate(self.views):
            is_sequence = isinstance(view, Declared) and view.declaration.max_length
            found += [(number, 1)] * view.slots if is_sequence else [(number, view.slots)]
        return [bag for bag in found if bag[1]]

    @functools.cached_property
    def unknown_rows(self) -> NDArray[np.int32]:
        """For each view without slots, the table's row for a value that has none of its own."""
        return (self.first_rows[: self.singles] + UNKNOWN).astype(np.int32)

    def is_unknown(self, encoded: Encoded) -> NDArray[np.bool_]:
        """Of shape [rows, views without slots]."""
        return encoded["views"][:, : self.singles] == self.unknown_rows

    @functools.cached_property
    def crossed_views(self) -> list[list[int]]:
        """For each cross, the views whose ids it depends on."""

        def views_of(field: int) -> list[int]:
            if field < len(self.views):
                return [field]
            curve = self.curves[field - len(self.views)]
            return [curve.view] if isinstance(curve, Popularity) else []

        return [[v for field, _ in own.factors for v in views_of(field)] for own in self.crosses]

    def column_of(self, number: int) -> str:
        """The column of a view, or of a curve counting on from those."""
        own = [*self.views, *self.curves][number]
        if isinstance(own, Popularity):
            return self.column_of(own.view)
        return own.column if isinstance(own, Curve) else " and ".join(own.columns)

    def name_of(self, number: int) -> str:
        """Of a view, or of a curve counting on from those."""
        own = [*self.views, *self.curves][number]
        if isinstance(own, Popularity):
            return f"the count of {self.name_of(own.view)}"
        if isinstance(own, Category) and own.part:
            return f"the {own.part} of {own.column}"
        return self.column_of(number)

    def encode(self, chunk: Chunk) -> Encoded:
        """The rows of the two tables as "views" and "crosses", the "weights" of the slots that
        bags have among the first, and the "positions" on the curves.
        """
        rows = rows_in(chunk)
        ids, weights, positions = self.parts(chunk)
        fields = self.fields(ids, positions) if self.crosses else []
        crosses = _each(rows)(lambda cross: cross.encode(fields), self.crosses)
        return {
            "views": _joined(ids, rows, np.int32) + self._offsets,
            "crosses": _joined(crosses, rows, np.int32)
            + self.first_cross_rows[:-1].astype(np.int32),
            "weights": _joined(weights, rows, np.float32),
            "positions": _joined(positions, rows, np.float32),
        }

    def parts(self, chunk: Chunk) -> tuple[list[Any], list[Any], list[Any]]:
        """Each view's own ids, each bag's weights, and each curve's positions."""
        each = _each(rows_in(chunk))
        found = each(lambda view: view.encode(chunk), self.views)
        ids = [own[0] if view.slots else own for view, own in zip(self.views, found, strict=True)]
        weights = [own[1] for own in found[self.singles :]]
        return ids, weights, each(lambda curve: curve.encode(chunk, ids), self.curves)

    def fields(self, ids: list[Any], positions: list[Any]) -> list[Any]:
        """What is crossed: the ids, and the curves' pieces, with missing values far past them."""
        pieces = [np.fmin(np.minimum(own, PIECES - 1), 2 * PIECES) for own in positions]
        serials = [
            view.in_crosses(own) if isinstance(view, Category) and not view.slots else own
            for view, own in zip(self.views, ids, strict=True)
        ]
        return serials + [own.astype(np.int32) for own in pieces]

    def replace(self, **changes: Any) -> "Schema":
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def _offsets(self) -> NDArray[np.int32]:
        slots = [view.slots or 1 for view in self.views]
        return np.repeat(self.first_rows[:-1], slots).astype(np.int32)


SCHEMA = pydantic.TypeAdapter(Schema)


def stored_schema(values: dict[str, Any], format_version: int) -> Schema:
    """From the JSON values in a run or an export of that version."""
    return SCHEMA.validate_python(values if format_version >= 3 else upgraded(values))


def _each(rows: int) -> Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]:
    return in_parallel if rows >= _THREADED_ROWS else lambda function, own: list(map(function, own))


def _joined(parts: list[Any], rows: int, kind: Any) -> NDArray[Any]:
    # Whole rows are quick to write, and then one transposition serves for all.
    blocks = [part[None] if part.ndim == 1 else part.T for part in parts]
    return np.concatenate(blocks, dtype=kind).T if parts else np.zeros((rows, 0), kind)
