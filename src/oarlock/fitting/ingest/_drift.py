"""How later rows differ from the training rows, and training that prepares a model for that.

Tomorrow's rows have a day that the model has never seen, and often new users too. So training hides
such values about as often as they will be new, and the model learns to do without them. A number
that only grows, such as the time, is blurred, so that its curve follows the trend and does not
carry the luck of the last few days into all later ones.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Chunk
from oarlock.models.schema._curves import PIECES, Curve, Popularity
from oarlock.models.schema._schema import Encoded, Schema
from oarlock.models.schema._views import UNKNOWN

#: A value is hidden at most this often, so that most of its rows still teach its own effect.
_MOST_HIDDEN = 0.4
#: A smaller share of new values is noise, and from the larger one on, no value ever returns.
_FEWEST_NEW, _ALWAYS_NEW = 0.02, 0.95
_BLUR = PIECES / 4


@dataclass(frozen=True)
class Drift:
    """What is new in later rows.

    Attributes:
        new_shares: For each view without slots, the share of later rows whose value is new. It is
            empty if no later rows have been seen.
        trending: The curves on which later rows lie beyond the training rows.
    """

    new_shares: list[float] = field(default_factory=list)
    trending: list[int] = field(default_factory=list)

    @staticmethod
    def measure(schema: Schema, earlier: Chunk, later: Chunk) -> "Drift":
        """From samples of the rows that the vocabularies were counted in, and of later ones."""
        before, after = schema.encode(earlier), schema.encode(later)
        trending = [
            number
            for number, curve in enumerate(schema.curves)
            if isinstance(curve, Curve)
            and _lies_beyond(after["positions"][:, number], before["positions"][:, number])
        ]
        return Drift(
            _excess(unknown_shares(schema, after), unknown_shares(schema, before)), trending
        )

    def updated(self, before: NDArray[Any], after: NDArray[Any]) -> "Drift":
        """Given the `unknown_shares` of today's rows before and after their values got rows."""
        today = _excess(before, after)
        return Drift(np.mean([self.new_shares or today, today], 0).round(3).tolist(), self.trending)

    def with_new(self, views: list[int], singles: int) -> "Drift":
        """With these views' values always new."""
        shares = self.new_shares or [0.0] * singles
        return Drift([1.0 if n in views else own for n, own in enumerate(shares)], self.trending)

    def passing_fields(self, schema: Schema) -> set[int]:
        """The views and curves whose values no later row has, so that their crosses are useless."""
        views = {number for number, share in enumerate(self.new_shares) if share >= _ALWAYS_NEW}
        curves = [
            number
            for number, curve in enumerate(schema.curves)
            if number in self.trending or (isinstance(curve, Popularity) and curve.view in views)
        ]
        return views | {len(schema.views) + number for number in curves}

    def hiding_rates(self, schema: Schema) -> NDArray[np.float64]:
        return np.minimum(self.new_shares or [0.0] * schema.singles, _MOST_HIDDEN)

    def hide(self, schema: Schema, batch: Encoded, rng: np.random.Generator) -> None:
        if any(self.new_shares):
            # One draw serves a whole row, since a new user also brings a new zip code.
            draws = rng.random((len(batch["views"]), 1), np.float32)
            make_unknown(schema, batch, draws < self.hiding_rates(schema))

    def blur(self, batch: Encoded, rng: np.random.Generator) -> None:
        if self.trending:
            positions = batch["positions"][:, self.trending]
            blurred = positions + rng.normal(0, _BLUR, (len(positions), 1))
            batch["positions"][:, self.trending] = blurred.clip(0, PIECES)


def unknown_shares(schema: Schema, encoded: Encoded) -> NDArray[np.float64]:
    """For each view without slots, the share of the rows whose value has no row."""
    return schema.is_unknown(encoded).mean(0)


def make_unknown(schema: Schema, encoded: Encoded, is_hidden: NDArray[np.bool_]) -> None:
    """Changes rows in place to what they would be if some of their values were new.

    Args:
        is_hidden: Of shape [rows, views without slots].
    """
    np.copyto(encoded["views"][:, : schema.singles], schema.unknown_rows, where=is_hidden)
    for number, curve in enumerate(schema.curves):
        if isinstance(curve, Popularity):
            encoded["positions"][is_hidden[:, curve.view], number] = curve.levels[UNKNOWN]
    for number, views in enumerate(schema.crossed_views):
        has_hidden = is_hidden[:, views].any(1)
        encoded["crosses"][has_hidden, number] = schema.first_cross_rows[number] + UNKNOWN


def _excess(shares: NDArray[Any], usual: NDArray[Any]) -> list[float]:
    """Values that are merely rare are unknown in training too, so they need no hiding."""
    return np.where(shares - usual >= _FEWEST_NEW, shares - usual, 0).round(3).tolist()


def _lies_beyond(later: NDArray[Any], earlier: NDArray[Any]) -> bool:
    later, earlier = later[~np.isnan(later)], earlier[~np.isnan(earlier)]
    return bool(len(later) and len(earlier) and (earlier >= np.quantile(later, 0.1)).mean() < 0.1)
