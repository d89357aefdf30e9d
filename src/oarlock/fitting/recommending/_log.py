"""All events as numbers, sorted by user and time, and the choice of those to validate on."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock._base import notices
from oarlock._base.bags import Bags, filtered, owners
from oarlock._base.batches import take
from oarlock.data.cells import Cells, Floats, Integers, Mask
from oarlock.data.sources import Source
from oarlock.models.retrieval.events import (
    NO_VALUES,
    Columns,
    Vocabulary,
    distinct,
    read_columns,
    times_of,
)

_MOST_VALIDATION_USERS = 4096
#: Without an order, this share of a user's items is held out.
_HELD_OUT_SHARE = 0.2


class Split(NamedTuple):
    """A log's events, divided for validation."""

    training: Bags
    #: Those who are validated on. There may be none.
    users: Integers
    #: For each of those, the held-out items that the user has not had in training.
    relevant: Bags


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """Events by user, the oldest first. Those of one time are in the order of the files.

    Attributes:
        times: For each of `histories.values`. They are zeros if the log has none.
        is_new: For each, whether an earlier run has not had it.
    """

    users: Vocabulary
    items: Vocabulary
    histories: Bags
    times: Floats
    is_new: Mask

    @staticmethod
    def read(sources: Sequence[Source], columns: Columns, earlier: "Log | None") -> "Log":
        """Adds the sources' events to any earlier ones. An event that is repeated counts once."""
        users, items, *rest = read_columns(sources, columns.names)
        times = times_of(str(columns.time), rest[0]) if rest else np.zeros(len(users))
        if earlier is None:
            empty = [
                Vocabulary(NO_VALUES.text, all(source.holds_text(name) for source in sources))
                for name in (columns.user, columns.item)
            ]
            none = np.zeros(0, np.int32)
            earlier = Log(empty[0], empty[1], Bags(none, none), np.zeros(0), none == 0)
        return earlier._with_events(users, items, times)

    def _with_events(self, users: Cells, items: Cells, times: Floats) -> "Log":
        all_users, all_items = self.users.extended(users), self.items.extended(items)
        who = np.concatenate([owners(self.histories.lengths), all_users.find(users)])
        what = np.concatenate([self.histories.values, all_items.find(items)])
        when = np.concatenate([self.times, times])
        order = np.lexsort((what, when, who))
        is_first = np.ones(len(order), bool)
        is_first[1:] = np.any([np.diff(column[order]) != 0 for column in (who, what, when)], 0)
        if not is_first.all():
            notices.inform(f"{np.count_nonzero(~is_first):,} events are repeats, and count once.")
        kept = np.sort(order[is_first])
        kept = kept[np.lexsort((when[kept], who[kept]))]
        histories = Bags(what[kept], np.bincount(who[kept], minlength=len(all_users)))
        return Log(all_users, all_items, histories, when[kept], kept >= len(self.times))

    @property
    def has_order(self) -> bool:
        """Whether any user has events at two different times."""
        is_same_user = np.diff(owners(self.histories.lengths)) == 0
        return bool((is_same_user & (np.diff(self.times) != 0)).any())

    def split(self, is_ordered: bool, seed: int) -> Split:
        """Holds out new events of some users: all of their latest time, or else a random share."""
        rng = np.random.default_rng([seed, 0])
        items, lengths = self.histories.values, self.histories.lengths
        who = owners(lengths)
        if is_ordered:
            is_held = self.times == self.times[np.cumsum(lengths) - 1][who]
        else:
            is_held = rng.random(len(who)) < _HELD_OUT_SHARE
        is_held &= self.is_new
        # Items that a user has had are not recommended again, so they are nothing to measure by.
        pairs = (who << 32) + items
        is_relevant = is_held.copy()
        is_relevant[is_held] = ~np.isin(pairs[is_held], pairs[~is_held])
        has_relevant = np.bincount(who[is_relevant], minlength=len(lengths)) > 0
        has_history = np.bincount(who[~is_held], minlength=len(lengths)) > 0
        eligible = np.flatnonzero(has_relevant & has_history)
        count = min(_MOST_VALIDATION_USERS, len(eligible) // 2)
        users = np.sort(rng.choice(eligible, count, replace=False))
        training = filtered(self.histories, ~(is_held & np.isin(who, users)))
        return Split(training, users, distinct(take(filtered(self.histories, is_relevant), users)))

    def users_to_train(self, seed: int) -> Integers:
        """Those with new events, and as many of the others, so that a retrain forgets less."""
        lengths = self.histories.lengths
        is_active = np.bincount(owners(lengths)[self.is_new], minlength=len(lengths)) > 0
        others = np.random.default_rng([seed, 1]).permutation(
            np.flatnonzero(~is_active & (lengths > 1))
        )
        return np.concatenate([np.flatnonzero(is_active), others[: np.count_nonzero(is_active)]])
