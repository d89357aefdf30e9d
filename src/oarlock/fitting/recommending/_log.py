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
    complete_rows,
    distinct,
    read_all_rows,
    times_of,
)

_MOST_VALIDATION_USERS = 4096
#: Without an order, this share of a user's items is held out.
_HELD_OUT_SHARE = 0.2


class Split(NamedTuple):
    """A log's events, divided for validation."""

    training: Bags
    #: For each of the log's events, whether it is among `training`.
    is_training: Mask
    #: The users whose events are held out. There may be none.
    users: Integers
    #: For each of those users, the held-out items that the user has not had in training.
    relevant: Bags


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """Events by user, the oldest first. Those of one time are in the order of the files.

    Attributes:
        times: For each of `histories.values`. They are zeros if the log has none.
        is_new: For each event, whether it has come with this run's files.
        is_unlearned: For each event, whether the weights have yet to learn it. Those are the new
            events, and the events of earlier retrains that kept their previous model.
        skipped_rows: How many rows of this run's files lack a user, an item or a time.
        repeats: How many of their other rows repeat an event.
    """

    columns: Columns
    users: Vocabulary
    items: Vocabulary
    histories: Bags
    times: Floats
    is_new: Mask
    is_unlearned: Mask
    skipped_rows: int = 0
    repeats: int = 0

    @staticmethod
    def read(sources: Sequence[Source], columns: Columns, earlier: "Log | None") -> "Log":
        """Adds the sources' events to any earlier ones. An event that is repeated counts once."""
        all_rows = read_all_rows(sources, columns.names)
        users, items, *rest = complete_rows(columns.names, all_rows)
        times = times_of(str(columns.time), rest[0]) if rest else np.zeros(len(users))
        if earlier is None:
            no_users, no_items = (
                Vocabulary(NO_VALUES.text, all(source.holds_text(name) for source in sources))
                for name in (columns.user, columns.item)
            )
            none, mask = np.zeros(0, np.int32), np.zeros(0, bool)
            earlier = Log(columns, no_users, no_items, Bags(none, none), np.zeros(0), mask, mask)
        return earlier._with_events(users, items, times, len(all_rows[0]) - len(users))

    def _with_events(self, users: Cells, items: Cells, times: Floats, skipped_rows: int) -> "Log":
        all_users, all_items = self.users.extended(users), self.items.extended(items)
        who = np.concatenate([owners(self.histories.lengths), all_users.find(users)])
        what = np.concatenate([self.histories.values, all_items.find(items)])
        when = np.concatenate([self.times, times])
        order = np.lexsort((what, when, who))
        is_first = np.ones(len(order), bool)
        is_first[1:] = np.any([np.diff(column[order]) != 0 for column in (who, what, when)], 0)
        repeats = int(np.count_nonzero(~is_first))
        if repeats:
            notices.inform(f"{repeats:,} events are repeats, and count once.")
        kept = np.sort(order[is_first])
        kept = kept[np.lexsort((when[kept], who[kept]))]
        histories = Bags(what[kept], np.bincount(who[kept], minlength=len(all_users)))
        return dataclasses.replace(
            self,
            users=all_users,
            items=all_items,
            histories=histories,
            times=when[kept],
            is_new=kept >= len(self.times),
            is_unlearned=np.append(self.is_unlearned, np.ones(len(times), bool))[kept],
            skipped_rows=skipped_rows,
            repeats=repeats,
        )

    def counts(self) -> dict[str, int]:
        """What a run's result says of its events."""
        return {
            "users": len(self.users),
            "items": len(self.items),
            "events": len(self.times),
            "new_events": int(np.count_nonzero(self.is_new)),
            "skipped_rows": self.skipped_rows,
            "repeats": self.repeats,
        }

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
        is_training = ~(is_held & np.isin(who, users))
        relevant = distinct(take(filtered(self.histories, is_relevant), users))
        return Split(filtered(self.histories, is_training), is_training, users, relevant)

    def users_to_train(self, seed: int) -> Integers:
        """The users with unlearned events, and as many others, so that a retrain forgets less."""
        lengths = self.histories.lengths
        is_active = np.bincount(owners(lengths)[self.is_unlearned], minlength=len(lengths)) > 0
        others = np.random.default_rng([seed, 1]).permutation(
            np.flatnonzero(~is_active & (lengths > 1))
        )
        return np.concatenate([np.flatnonzero(is_active), others[: np.count_nonzero(is_active)]])
