"""Gives a trained model's schema rows for the values and combinations that new data brings."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import farmhash
import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Cells, Chunk
from oarlock.fitting.ingest._inference import Training
from oarlock.models.schema._crosses import Cross
from oarlock.models.schema._curves import Curve, Popularity
from oarlock.models.schema._schema import Schema, View
from oarlock.models.schema._views import UNKNOWN, Category, Number

#: For each view, the values that have occurred too seldom for a row, and how often, oldest first.
Waiting: TypeAlias = list[list[tuple[str | None, int]]]
NEW = -1

_MOST_WAITING, _MOST_COMBINATIONS = 100_000, 500_000


class Grown(NamedTuple):
    schema: Schema
    waiting: Waiting


def grown(
    schema: Schema,
    counts: Mapping[str, NDArray[Any]],
    waiting: Waiting,
    training: Training,
    chunks: Iterable[Chunk],
    note: Callable[[str], None],
) -> Grown:
    """Curves and buckets stay as they are, since their ranges are learned.

    Args:
        counts: By table, how many rows of data have had each of its rows so far.
        waiting: It is empty if no values wait.
        training, chunks: The new rows, by column and all together.
    """
    views, still_waiting = [], []
    for number, view in enumerate(schema.views):
        seen = dict(waiting[number]) if waiting else {}
        if isinstance(view, Category) and not view.buckets:
            first = schema.first_rows[number]
            past = counts["views"][first + 1 : first + view.rows]
            view = _grown_category(view, past, seen, training, note)
        elif isinstance(view, Number) and np.isnan(training.sample[view.column].numbers).any():
            view = dataclasses.replace(view, has_missing=True)
        views.append(view)
        still_waiting.append(list(seen.items())[-_MOST_WAITING:])
    curves = [_moved_curve(curve, schema.views, views) for curve in schema.curves]
    wider = schema.replace(views=views, curves=curves)
    crosses = _grown_crosses(wider, counts["crosses"], chunks) if schema.crosses else []
    return Grown(wider.replace(crosses=crosses), still_waiting)


def row_sources(old: Schema, new: Schema) -> dict[str, NDArray[np.int64]]:
    """By table, the row that each of `new`'s rows had in `old`, or `NEW`."""
    views = np.full(new.first_rows[-1], NEW)
    for number, (before, after) in enumerate(zip(old.views, new.views, strict=True)):
        own = _view_sources(before, after)
        start = new.first_rows[number]
        views[start : start + after.rows] = np.where(own == NEW, NEW, own + old.first_rows[number])
    if not new.crosses:
        return {"views": views}
    crosses = []
    for first, was, now in zip(old.first_cross_rows, old.crosses, new.crosses, strict=False):
        own = _sources(was.keys, now.keys)
        crosses.append(np.where(own == NEW, NEW, own + first))
    return {"views": views, "crosses": np.concatenate(crosses)}


def _grown_category(
    view: Category,
    past: NDArray[Any],
    seen: dict[str | None, int],
    training: Training,
    note: Callable[[str], None],
) -> Category:
    """`seen` has the view's waiting values, and is brought up to date."""
    values, counts = training.commonest(
        view, len(view.values) + training.max_values + _MOST_WAITING
    )
    rows = view.rows_of(Cells.listed(values))
    totals = past + np.bincount(rows, counts, view.rows)[1:]
    admitted: dict[str | None, int] = {}
    for place in np.flatnonzero(rows == UNKNOWN):
        value = values[place]
        count = seen.pop(value, 0) + int(counts[place])
        (admitted if count >= training.min_count else seen)[value] = count
    is_kept, has_room = _most_used(totals, np.array([*admitted.values()]), training.max_values)
    new = list(itertools.compress(admitted, has_room))
    seen |= {value: admitted[value] for value in itertools.compress(admitted, ~has_room)}
    if not (is_kept.all() and has_room.all()):
        note(
            f"Warning: {view.column!r} is at its limit of {training.max_values:,} values "
            f"(max_values), so the commonest have the rows. {len(new):,} of {len(admitted):,} new "
            f"values got one, and {(~is_kept).sum():,} old ones lost theirs."
        )
    kept = list(itertools.compress(view.values, is_kept))
    if is_kept.all() and not view.serials:
        return dataclasses.replace(view, values=kept + new)
    # Rows move up into the gaps, and crosses must not take one value's combinations for another's.
    serials = view.in_crosses(np.arange(1, view.rows))[is_kept].tolist()
    serials += [2**32 + farmhash.fingerprint32(value or "") for value in new]
    known = set(kept)
    aliases = {alias: value for alias, value in view.aliases.items() if value in known}
    return dataclasses.replace(view, values=kept + new, aliases=aliases, serials=serials)


def _grown_crosses(schema: Schema, past: NDArray[Any], chunks: Iterable[Chunk]) -> list[Cross]:
    found: list[list[Any]] = [[] for _ in schema.crosses]
    for chunk in chunks:
        ids, _, positions = schema.parts(chunk)
        fields = schema.fields(ids, positions)
        for cross, own in zip(schema.crosses, found, strict=True):
            own.append(np.unique(cross.keys_of(fields), return_counts=True))
    crosses = []
    for cross, first, own in zip(schema.crosses, schema.first_cross_rows, found, strict=False):
        each_keys, each_counts = map(np.concatenate, zip(*own, strict=True))
        keys, places = np.unique(each_keys, return_inverse=True)
        counts, rows = np.bincount(places, each_counts), cross.rows_of(keys)
        totals = (past[first : first + cross.rows] + np.bincount(rows, counts, cross.rows))[1:]
        is_kept, has_room = _most_used(totals, counts[rows == UNKNOWN], _MOST_COMBINATIONS)
        kept = list(itertools.compress(cross.keys, is_kept))
        crosses.append(Cross(cross.factors, kept + keys[rows == UNKNOWN][has_room].tolist()))
    return crosses


def _most_used(old: NDArray[Any], new: NDArray[Any], limit: int) -> tuple[Any, Any]:
    """Which of the old and of the new counts are among the `limit` highest. Old ones win ties."""
    is_chosen = np.zeros(len(old) + len(new), bool)
    is_chosen[np.argsort(-np.concatenate([old, new]), kind="stable")[:limit]] = True
    return is_chosen[: len(old)], is_chosen[len(old) :]


def _moved_curve(
    curve: Curve | Popularity, before: list[View], after: list[View]
) -> Curve | Popularity:
    if not isinstance(curve, Popularity):
        return curve
    return curve.moved(_view_sources(before[curve.view], after[curve.view]))


def _view_sources(before: View, after: View) -> NDArray[np.int64]:
    if isinstance(before, Category) and isinstance(after, Category) and not before.buckets:
        return _sources(before.values, after.values)
    return np.append(np.arange(before.rows), np.full(after.rows - before.rows, NEW))


def _sources(old: list[Any], new: list[Any]) -> NDArray[np.int64]:
    """For the unknown row, and then for the row of each of `new`."""
    if new[: len(old)] == old:
        return np.append(np.arange(1 + len(old)), np.full(len(new) - len(old), NEW))
    rows = {value: row for row, value in enumerate(old, 1)}
    return np.array([UNKNOWN, *(rows.get(value, NEW) for value in new)])
