"""Fits views and curves to the training rows."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Cells, Chunk, Part
from oarlock.data._lists import items_of
from oarlock.fitting.ingest import _counts
from oarlock.fitting.ingest._uses import Use, choose
from oarlock.models.schema._curves import Curve, Popularity
from oarlock.models.schema._declared import Declaration, Declared
from oarlock.models.schema._labels import Label
from oarlock.models.schema._schema import Schema, View
from oarlock.models.schema._views import Category

#: Lists are cut at the length that this share of them is within, and at `_MOST_SLOTS`.
_WHOLE_LISTS, _FEWEST_SLOTS, _MOST_SLOTS = 0.999, 16, 64
#: Popularity helps where there are this many ids, and the usual one is seen less than this often.
_MANY_IDS, _RARE = 50, 300
_PLENTY_OF_ROWS = 2_000_000
#: A view without values is kept if the held-out rows show that it will get some.
_REPEATS_IN_SAMPLE = 5


@dataclass(frozen=True)
class Decision:
    column: str
    use: str
    detail: str
    #: Whether it is left out as a row id.
    is_row_id: bool = False


@dataclass(frozen=True)
class Training:
    """The rows to fit a schema to.

    Attributes:
        read: Gives a column of the rows that are trained on, a part at a time, with their weights.
        rows: How many those are.
        sample, weights: Some of all rows. A column's use and range need no labels, so they are
            also taken from the held-out rows, which the kept model has to learn from too.
        connection: For counting.
    """

    read: Callable[[str], Iterable[tuple[Cells, NDArray[Any]]]]
    rows: int
    sample: Chunk
    weights: NDArray[Any]
    connection: Any
    min_count: int
    max_values: int

    def filled(self, view: Category) -> tuple[Category, NDArray[Any]]:
        """The view with its values, and their counts.

        Values seen fewer than `min_count` times map to the unknown row, so that row is trained
        before new values reach it.
        """
        found = _counts.frequent(
            self.connection, self._parts(view), self.min_count, self.max_values
        )
        if found is None:
            return dataclasses.replace(view, buckets=2 * self.max_values), np.zeros(0)
        return dataclasses.replace(view, values=found[0]), found[1]

    def commonest(self, view: Category, most: int) -> _counts.Counted:
        return _counts.commonest(self.connection, self._parts(view), most)

    def _parts(self, view: Category) -> Iterator[_counts.Part]:
        for cells, weights in self.read(view.column):
            # A row counts as often as it outweighs the mean one, and at least once.
            yield view.counted(cells, np.maximum(weights + 1e-3, 1) // 1)


def infer(
    training: Training,
    label: Label,
    uses: Mapping[str, Use | None],
    declarations: Sequence[Declaration],
) -> tuple[Schema, list[Decision]]:
    """`uses` has the columns to fit, with None where the data is to decide."""
    counted: list[tuple[View, Any]] = []
    curves: list[Curve | Popularity] = []
    decisions = []
    # No more than two at once, since they share the connection's memory.
    with ThreadPoolExecutor(2) as pool:
        fits = list(pool.map(lambda column: _fit_column(training, column, uses[column]), uses))
    for views, own_curves, decision in fits:
        counted, curves = counted + views, curves + own_curves
        decisions.append(decision)
    for own in declarations:
        if own.kind == "numeric":
            parts = range(own.width or 1)
            curves += [
                Curve.fit(training.sample, own.columns[0], part, own.default, training.weights)
                for part in parts
            ]
            decisions.append(Decision(own.columns[0], "declared", "numeric"))
        else:
            counted.append((fitted := Declared.fit(own, training.sample), np.zeros(0)))
            decisions.append(Decision(" and ".join(fitted.columns), "declared", fitted.size))
    if not counted and not curves:
        reasons = "; ".join(f"{d.column!r}: {d.detail}" for d in decisions[:5])
        raise ValueError(f"No column besides the label can be learned from. {reasons}".strip())
    counted.sort(key=lambda own: own[0].slots > 0)
    _check_shared([view for view, _ in counted if isinstance(view, Declared)])
    for number, (view, counts) in enumerate(counted):
        is_long_tailed = len(counts) >= _MANY_IDS and np.median(counts) < _RARE and counts.max() > 1
        if is_long_tailed and not view.slots and training.rows < _PLENTY_OF_ROWS:
            curves.append(Popularity.fit(number, counts))
    return Schema(label, [view for view, _ in counted], curves), decisions


def described(schema: Schema, before: Schema, uses: Mapping[str, Use]) -> list[Decision]:
    """How a known schema uses each column, and what it has gained since `before`."""
    details: dict[str, list[str]] = {column: [] for column in schema.columns}
    for view, old in zip(schema.views, before.views, strict=True):
        new = f" ({view.rows - old.rows:,} new)" if view.rows > old.rows else ""
        details[view.columns[0]].append(view.size + new)
    return [
        Decision(name, uses.get(name, "declared"), ", ".join(own)) for name, own in details.items()
    ]


def _fit_column(
    training: Training, column: str, asked: Use | None
) -> tuple[list[Any], list[Any], Decision]:
    cells = training.sample[column]
    use, remark = (asked, "") if asked else choose(column, cells, training.rows)
    if use == "ignore":
        return [], [], Decision(column, use, remark, is_row_id=True)
    views = [training.filled(view) for view in _views_for(column, use, cells)]
    is_constant = len(cells.values) == 1
    if asked not in ("category", "both"):
        views = [(view, counts) for view, counts in views if _tells_apart(view, cells)]
    curves: list[Curve] = []
    if use in ("number", "both", "time"):
        part = "time" if use == "time" else None
        curves.append(Curve.fit(training.sample, column, part, weights=training.weights))
    if not views and not curves:
        why = "always the same" if cells.is_present.any() else "always missing"
        detail = ", ".join(filter(None, [why if is_constant else "no value repeats", remark]))
        return [], [], Decision(column, "ignore", detail, is_row_id=not is_constant and not remark)
    missing = cells.count(~cells.is_present)
    details = [view.size for view, _ in views] + [curve.size for curve in curves]
    details += [f"{missing / len(cells):.1%} missing" * (missing > 0), remark]
    use = "number" if use == "both" and not views else use
    return views, curves, Decision(column, use, ", ".join(filter(None, details)))


def _views_for(column: str, use: Use, cells: Cells) -> list[Category]:
    """As yet without their values."""
    if use == "number":
        return []
    if use == "time":
        parts: list[Part] = ["day", "weekday", "hour"]
        return [Category(column, [], part) for part in parts]
    if use == "list":
        lengths = items_of(cells)[1][cells.codes]
        usual = max(np.quantile(lengths, _WHOLE_LISTS, method="higher"), _FEWEST_SLOTS)
        slots = int(max(1, min(lengths.max(), usual, _MOST_SLOTS)))
        return [Category(column, [], of_sets=True), Category(column, [], slots=slots)]
    return [Category(column, [])]


def _tells_apart(view: Category, sample: Cells) -> bool:
    """Whether some value repeats, and some row has another or none."""
    values, counts = view.counted(sample, np.ones(len(sample)))
    totals = np.bincount(Cells.of(values).codes, counts, 1)
    repeats = bool(view.buckets or view.values or totals.max() >= _REPEATS_IN_SAMPLE)
    return repeats and (
        len(view.values) > 1 or (totals > 0).sum() > 1 or totals.max() < len(sample)
    )


def _check_shared(views: Sequence[Declared]) -> None:
    sizes: dict[str, int] = {}
    for view in views:
        if (table := view.declaration.table) and sizes.setdefault(table, view.rows) != view.rows:
            raise ValueError(
                f"Features that share the table {table!r} need equal buckets, got "
                f"{sizes[table]:,} and {view.rows:,}."
            )
