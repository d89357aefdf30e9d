"""Extends a trained model's schema with the values and combinations that new rows bring.

Numeric features and hash buckets stay as they are, since the model has learned their ranges.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import farmhash
import numpy as np

from oarlock._base import notices
from oarlock._base.types import HostArray
from oarlock.data.cells import Cells, Chunk, Integers, Mask
from oarlock.data.threads import in_parallel
from oarlock.fitting.ingest._columns import with_only
from oarlock.fitting.ingest._counting import TrainingColumns, Vocabulary
from oarlock.fitting.ingest._dataset import Dataset
from oarlock.fitting.ingest._row_counts import RowCounts
from oarlock.models.schema import (
    CROSSES,
    UNKNOWN_ID,
    AnyCross,
    CategoricalFeature,
    CountedCross,
    Cross,
    FrequencyFeature,
    IdFeature,
    Schema,
)

#: For each categorical feature, the values that have occurred too seldom to get a row, with their
#: counts and the oldest first. It is empty for a model that has never been extended.
WaitingValues: TypeAlias = list[list[tuple[str | None, int]]]
#: Stands for the old row, or the old id, of a value that is new.
NEW_ROW = -1

#: A past count sums many days. It weighs this much against today's in the contest for rows, or an
#: id that was common and is gone would keep a new one waiting for weeks.
_WEIGHT_OF_PAST = 0.05
_MAX_WAITING = 100_000
_MAX_COMBINATIONS = 500_000

_Value = TypeVar("_Value")


class GrownSchema(NamedTuple):
    schema: Schema
    waiting: WaitingValues


def grow_schema(
    schema: Schema, counts: RowCounts, waiting: WaitingValues, dataset: Dataset, is_chosen: Mask
) -> GrownSchema:
    """Gives rows to new values that occur often enough. At a limit, the commonest have the rows.

    The side tables become those that the dataset was read with.

    Args:
        schema: The trained model's.
        counts: How much data has trained each row of its tables so far.
        waiting: The values that were still too rare the last time.
        dataset: Has the new rows.
        is_chosen: Which of the dataset's rows to use.
    """
    features = list(schema.categorical)
    rare_counts = [dict(values) for values in waiting] or [{} for _ in features]
    growing = {
        number: feature
        for number, feature in enumerate(features)
        if isinstance(feature, CategoricalFeature) and not feature.buckets
    }
    with dataset.training_columns(is_chosen) as training:
        found = training.commonest(list(growing.values()), training.max_values + _MAX_WAITING)
        tallies = in_parallel(lambda pair: _tally(*pair), zip(growing.values(), found, strict=True))
        for (number, feature), tally in zip(growing.items(), tallies, strict=True):
            past = counts[schema.table_names[number]]
            features[number] = _grow_vocabulary(feature, past, tally, rare_counts[number], training)
    still_waiting = [list(rare.items())[-_MAX_WAITING:] for rare in rare_counts]

    numeric = list(schema.numeric)
    for number, frequency in enumerate(numeric):
        if isinstance(frequency, FrequencyFeature):
            old_ids = _old_ids(schema.categorical[frequency.source], features[frequency.source])
            numeric[number] = frequency.reindexed(old_ids)
    side_tables = with_only(dataset.roles.side_tables, schema.columns)
    grown = dataclasses.replace(
        schema, categorical=features, numeric=numeric, side_tables=side_tables
    )
    if schema.crosses:
        chunks = (chunk.cells for chunk in dataset.chunks(schema.columns, is_chosen))
        grown = dataclasses.replace(grown, crosses=_grow_crosses(grown, counts[CROSSES], chunks))
    return GrownSchema(grown, still_waiting)


def old_rows(old: Schema, new: Schema) -> dict[str, Integers]:
    """Returns, by table, the row that each of `new`'s rows had in `old`, or `NEW_ROW`."""
    result: dict[str, Integers] = {
        table: np.arange(rows) for table, rows in new.table_sizes.items()
    }
    for table, before, after in zip(new.table_names, old.categorical, new.categorical, strict=True):
        result[table] = _old_ids(before, after)
    for number, (rows, start) in enumerate(zip(new.cross_rows, old.cross_offsets, strict=False)):
        ids = _old_cross_ids(old.crosses[number], new.crosses[number])
        result[CROSSES][rows] = np.where(ids == NEW_ROW, NEW_ROW, start + ids)
    return result


class _Tally(NamedTuple):
    """A feature's values in the new rows."""

    #: How often each of its ids occurs.
    id_counts: HostArray
    unknown: Vocabulary


def _tally(feature: CategoricalFeature, found: Vocabulary) -> _Tally:
    values, counts = found
    ids = feature.ids_of(Cells(values, np.arange(len(values))))
    is_unknown = ids == UNKNOWN_ID
    unknown = Vocabulary(values.filter(is_unknown), counts[is_unknown])
    return _Tally(np.bincount(ids, counts, feature.num_ids), unknown)


def _grow_vocabulary(
    feature: CategoricalFeature,
    past_counts: HostArray,
    tally: _Tally,
    rare_counts: dict[str | None, int],
    training: TrainingColumns,
) -> CategoricalFeature:
    """Extends one feature, given the past count of each id, and brings `rare_counts` up to date."""
    known_counts = (_WEIGHT_OF_PAST * past_counts + tally.id_counts)[1:]
    values = tally.unknown.values.to_pylist()
    counts = tally.unknown.counts
    if rare_counts:
        counts = counts + np.array([rare_counts.pop(value, 0) for value in values], np.int64)
    is_common = counts >= training.min_count
    counted = list(zip(values, counts.tolist(), strict=True))
    candidates = dict(itertools.compress(counted, is_common.tolist()))
    rare_counts.update(itertools.compress(counted, (~is_common).tolist()))

    candidate_counts = np.array(list(candidates.values()))
    is_kept, is_admitted = _commonest(known_counts, candidate_counts, training.max_values)
    admitted = list(itertools.compress(candidates, is_admitted))
    for value in itertools.compress(candidates, ~is_admitted):
        rare_counts[value] = candidates[value]
    if not (is_kept.all() and is_admitted.all()):
        notices.warn(
            f"{feature.column!r} is at its limit of {training.max_values:,} values (max_values), "
            f"so the commonest have the rows. {len(admitted):,} of {len(candidates):,} new values "
            f"got one, and {(~is_kept).sum():,} old ones lost theirs."
        )
    return _with_values(feature, is_kept, admitted)


def _with_values(
    feature: CategoricalFeature, is_kept: Mask, added: list[str | None]
) -> CategoricalFeature:
    if is_kept.all() and not added:
        # The same object keeps the index of its values.
        return feature
    if is_kept.all() and not feature.serials:
        return dataclasses.replace(feature, values=feature.values + added)
    kept = list(itertools.compress(feature.values, is_kept))
    # Ids move up into the gaps, and crosses must not take one value's combinations for another's.
    serials = feature.stable_ids(np.arange(1, feature.num_ids))[is_kept].tolist()
    serials += [2**32 + farmhash.fingerprint32(value or "") for value in added]
    known = set(kept)
    aliases = {alias: value for alias, value in feature.aliases.items() if value in known}
    return dataclasses.replace(feature, values=kept + added, aliases=aliases, serials=serials)


def _grow_crosses(
    schema: Schema, past_counts: HostArray, chunks: Iterable[Chunk]
) -> list[AnyCross]:
    """Extends the crosses of a schema whose features have been extended already."""
    plain = [x.counted if isinstance(x, CountedCross) else x for x in schema.keyed_crosses]
    counts_by_cross: list[list[tuple[HostArray, HostArray]]] = [[] for _ in plain]
    for chunk in chunks:
        values = schema.encode_features(chunk)
        levels = schema.discretize(values.ids, values.positions)
        for cross, partial_counts in zip(plain, counts_by_cross, strict=True):
            partial_counts.append(np.unique(cross.hash(levels), return_counts=True))

    crosses: list[AnyCross] = []
    for old, rows, parts in zip(
        schema.keyed_crosses, schema.cross_rows, counts_by_cross, strict=False
    ):
        keys, counts = map(np.concatenate, zip(*parts, strict=True))
        if isinstance(old, CountedCross):
            cross, totals = _grow_cross(old.counted, np.array(old.counts), keys, counts)
            crosses.append(CountedCross(cross, totals.astype(int).tolist()))
        else:
            crosses.append(_grow_cross(old, past_counts[rows][1:], keys, counts)[0])
    # A tree has had a row for each of its leaves from the start.
    return [*crosses, *schema.trees]


def _grow_cross(
    cross: Cross, past_counts: HostArray, keys: HostArray, counts: HostArray
) -> tuple[Cross, HostArray]:
    """Adds keys, which may repeat. Returns the cross, and the total count of each of its keys."""
    keys, key_numbers = np.unique(keys, return_inverse=True)
    counts = np.bincount(key_numbers, counts)
    ids = cross.ids_of(keys)
    is_new = ids == UNKNOWN_ID
    known_counts = past_counts + np.bincount(ids, counts, cross.num_ids)[1:]
    is_kept, is_admitted = _commonest(known_counts, counts[is_new], _MAX_COMBINATIONS)
    kept = list(itertools.compress(cross.keys, is_kept))
    grown = Cross(cross.factors, kept + keys[is_new][is_admitted].tolist())
    return grown, np.append(known_counts[is_kept], counts[is_new][is_admitted])


def _commonest(old: HostArray, new: HostArray, limit: int) -> tuple[Mask, Mask]:
    """Returns which old and which new counts are among the `limit` highest. Old ones win ties."""
    if len(old) + len(new) <= limit:
        return np.ones(len(old), bool), np.ones(len(new), bool)
    is_chosen = np.zeros(len(old) + len(new), bool)
    is_chosen[np.argsort(-np.concatenate([old, new]), kind="stable")[:limit]] = True
    return is_chosen[: len(old)], is_chosen[len(old) :]


def _old_ids(before: IdFeature, after: IdFeature) -> Integers:
    """Returns the id that each of `after`'s ids had in `before`, or `NEW_ROW`."""
    if isinstance(before, CategoricalFeature) and not before.buckets:
        assert isinstance(after, CategoricalFeature)
        return _old_positions(before.values, after.values)
    return np.arange(before.num_ids)


def _old_cross_ids(before: AnyCross, after: AnyCross) -> Integers:
    if isinstance(before, Cross) and isinstance(after, Cross):
        return _old_positions(before.keys, after.keys)
    return np.arange(before.num_ids)


def _old_positions(old: Sequence[_Value], new: Sequence[_Value]) -> Integers:
    """Does the same for two vocabularies, whose ids start at 1 after the unknown one."""
    if new[: len(old)] == old:
        return np.append(np.arange(1 + len(old)), np.full(len(new) - len(old), NEW_ROW))
    old_ids = {value: number for number, value in enumerate(old, 1)}
    return np.array([UNKNOWN_ID, *(old_ids.get(value, NEW_ROW) for value in new)])
