"""Measures how later rows differ from the training rows, and prepares a model for that.

Tomorrow's rows have a day that the model has never seen, and often new users too. So training hides
such values about as often as they will be new, and the model learns to do without them. A number
that only grows, such as the time, is blurred, so that its function follows the trend and does not
carry the luck of the last few days into all later ones.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from oarlock.data.cells import Chunk, Floats, Mask, count_rows, evenly_spaced, select_rows
from oarlock.models.schema import (
    CATEGORICAL,
    CROSSES,
    POSITIONS,
    UNKNOWN_ID,
    CategoricalFeature,
    Encoded,
    FrequencyFeature,
    NumericFeature,
    Schema,
)

#: A value is hidden at most this often, so that most of its rows still teach its own effect.
_MAX_HIDING_RATE = 0.4
#: A smaller share of new values than this is noise.
_MIN_NEW_SHARE = 0.02
#: From this share of new values on, no value is taken ever to return.
_ALWAYS_NEW_SHARE = 0.95
#: The standard deviation of the blur, as a share of a feature's range of positions.
_BLUR = 0.25
#: This many rows give a share to within half a percent.
_ENOUGH_ROWS = 2**15


@dataclass(frozen=True)
class Drift:
    """What is new in later rows. It is stored with a model's evidence.

    Attributes:
        new_shares: For each single-valued feature, the share of later rows whose value is new. It
            is empty if no later rows have been seen.
        trending: The positions in `Schema.numeric` of the features on which later rows lie beyond
            the training rows.
    """

    new_shares: list[float] = field(default_factory=list)
    trending: list[int] = field(default_factory=list)

    @staticmethod
    def measure(schema: Schema, earlier: Chunk, later: Chunk) -> "Drift":
        """Compares samples of the rows that the vocabularies were counted in, and of later ones."""
        before, after = (
            schema.encode(select_rows(chunk, evenly_spaced(count_rows(chunk), _ENOUGH_ROWS)))
            for chunk in (earlier, later)
        )
        trending = [
            number
            for number, feature in enumerate(schema.numeric)
            if isinstance(feature, NumericFeature)
            and _lies_beyond(after[POSITIONS][:, number], before[POSITIONS][:, number])
        ]
        new_shares = _excess(unknown_shares(schema, after), unknown_shares(schema, before))
        return Drift(new_shares, trending)

    def updated(self, unknown_before: Floats, unknown_after: Floats) -> "Drift":
        """Averages in today's rows, given their `unknown_shares` before and after a schema grew."""
        today = _excess(unknown_before, unknown_after)
        earlier = self.new_shares if self.new_shares else today
        return Drift(np.mean([earlier, today], axis=0).round(3).tolist(), self.trending)

    def with_always_new(self, features: Collection[int], schema: Schema) -> "Drift":
        """Returns a copy in which the values of these single-valued features are always new."""
        shares = self._all_new_shares(schema)
        shares = [1.0 if number in features else share for number, share in enumerate(shares)]
        return Drift(shares, self.trending)

    def transient_features(self, schema: Schema) -> set[int]:
        """Returns the features whose values no later row has, so that their crosses are useless."""
        always_new = {n for n, share in enumerate(self.new_shares) if share >= _ALWAYS_NEW_SHARE}
        trending = {len(schema.categorical) + number for number in self.trending}
        return _with_frequencies(always_new, schema) | trending

    def hidden_features(self, schema: Schema) -> set[int]:
        """Returns the features whose values training sometimes hides, with their frequencies."""
        return _with_frequencies(np.flatnonzero(self.new_shares).tolist(), schema)

    def hiding_rates(self, schema: Schema) -> Floats:
        """Returns how often training hides the value of each single-valued feature."""
        return np.minimum(self._all_new_shares(schema), _MAX_HIDING_RATE)

    def hide(self, schema: Schema, batch: Encoded, rng: np.random.Generator) -> None:
        """Makes some of a batch's values unknown, in place."""
        if any(self.new_shares):
            # One draw serves a whole row, since a new user also brings a new zip code.
            draws = rng.random((len(batch[CATEGORICAL]), 1), np.float32)
            make_unknown(schema, batch, draws < self.hiding_rates(schema))

    def blur(self, schema: Schema, batch: Encoded, rng: np.random.Generator) -> None:
        """Adds noise to the positions of a batch's trending features, in place."""
        if self.trending:
            pieces = schema.model_constants.pieces
            positions = batch[POSITIONS][:, self.trending]
            blurred = positions + rng.normal(0, _BLUR * pieces, (len(positions), 1))
            batch[POSITIONS][:, self.trending] = blurred.clip(0, pieces)

    def _all_new_shares(self, schema: Schema) -> list[float]:
        return self.new_shares if self.new_shares else [0.0] * schema.num_single


def unknown_shares(schema: Schema, encoded: Encoded) -> Floats:
    """Returns, for each single-valued feature, the share of the rows whose value is unknown."""
    return schema.is_unknown(encoded).mean(0)


def make_unknown(schema: Schema, encoded: Encoded, is_hidden: Mask) -> None:
    """Changes rows in place to what they would be if some of their values were new.

    `is_hidden` has the shape [rows, single-valued features].
    """
    np.copyto(encoded[CATEGORICAL][:, : schema.num_single], UNKNOWN_ID, where=is_hidden)
    for number, feature in enumerate(schema.numeric):
        if isinstance(feature, FrequencyFeature):
            encoded[POSITIONS][is_hidden[:, feature.source], number] = feature.levels[UNKNOWN_ID]
    for number, dependencies in enumerate(schema.cross_dependencies):
        has_hidden = is_hidden[:, dependencies].any(1)
        encoded[CROSSES][has_hidden, number] = schema.cross_offsets[number] + UNKNOWN_ID


def calendar_day_features(schema: Schema, column: str | None) -> Mask:
    """Returns whether each single-valued feature is the calendar day of that column."""
    is_day = [
        isinstance(feature, CategoricalFeature)
        and feature.column == column
        and feature.part == "day"
        for feature in schema.categorical[: schema.num_single]
    ]
    return np.array(is_day, bool)


def _with_frequencies(categorical: Collection[int], schema: Schema) -> set[int]:
    """Adds the numbers of the features that count the values of these."""
    return set(categorical) | {
        number
        for number, feature in enumerate(schema.numeric, len(schema.categorical))
        if isinstance(feature, FrequencyFeature) and feature.source in categorical
    }


def _excess(unknown: Floats, usually_unknown: Floats) -> list[float]:
    """Values that are merely rare are unknown in training too, so they need no hiding."""
    excess = unknown - usually_unknown
    return np.where(excess >= _MIN_NEW_SHARE, excess, 0).round(3).tolist()


def _lies_beyond(later: Floats, earlier: Floats) -> bool:
    """Returns whether nine tenths of the later positions are above nine tenths of the earlier."""
    later = later[~np.isnan(later)]
    earlier = earlier[~np.isnan(earlier)]
    if not len(later) or not len(earlier):
        return False
    return bool((earlier >= np.quantile(later, 0.1)).mean() < 0.1)
