"""Compares a retrain with the model that it started from, and notices a day of broken events."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from oarlock._base import notices
from oarlock._base.bags import Bags, filtered, owners, starts_of
from oarlock._base.types import HostArray, JsonObject
from oarlock.data.cells import Floats
from oarlock.fitting.recommending._log import Log, Split
from oarlock.fitting.recommending._validation import VALIDATION_K
from oarlock.models.retrieval.metrics import NAMES, means_of
from oarlock.models.retrieval.model import Recommender

#: Fewer events, or fewer held-out users, are too few to call a day broken.
_FEWEST = 30
#: Dropping a sound day for bad luck on its held-out events would lose what it has to teach. So the
#: previous model has to be better by this many standard errors.
_STANDARD_ERRORS = 2
#: Ids look renamed if the share of events with a new id is this much above the usual share.
_MOST_EXTRA_NEW_IDS = 0.5
#: Events look shuffled if their affinity is below this share of the usual affinity, and is also
#: this many standard errors below the usual one.
_LEAST_SHARE_OF_AFFINITY = 0.3
_AFFINITY_STANDARD_ERRORS = 3.5
_MOST_AFFINITY_USERS = 2048


class Mean(NamedTuple):
    """A mean over users, and its standard error."""

    value: float
    error: float

    @staticmethod
    def of(values: Floats) -> "Mean":
        if len(values) < 2:
            return Mean(float(values.sum()), math.inf)
        return Mean(float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)))


@dataclasses.dataclass(frozen=True)
class Usual:
    """What a run has seen of its events, for the next retrain to compare its own with.

    Attributes:
        affinity: What `affinity` gave for the kept model on its held-out events.
        new_ids: By "user" and "item", the share of a retrain's events whose id was new.
    """

    affinity: Mean | None = None
    new_ids: dict[str, float] = dataclasses.field(default_factory=dict)


class Verdict(NamedTuple):
    """How the previous model has done on a retrain's held-out events."""

    figures: JsonObject
    keeps_previous: bool
    looks_shuffled: bool


def with_events(model: Recommender, log: Log, histories: Bags) -> Recommender:
    """Returns a model with the same weights that knows the users, items and events of a later log.

    Its new items have no vector, so the network passes them over in a history.
    """

    def padded(array: HostArray, rows: int) -> HostArray:
        result = np.zeros((rows, *array.shape[1:]), array.dtype)
        result[: len(array)] = array
        return result

    users = model.user_vectors
    return dataclasses.replace(
        model,
        users=log.users,
        items=log.items,
        histories=histories,
        is_set_aside=np.zeros(len(histories.values), bool),
        counts=padded(model.counts, len(log.items)),
        item_vectors=padded(model.item_vectors, len(log.items)),
        user_vectors=None if users is None else padded(users, len(log.users)),
    )


def check_new_ids(log: Log, usual: Usual) -> dict[str, float]:
    """Warns if a retrain's users or items look renamed. Returns the value of `Usual.new_ids`."""
    count = int(log.is_new.sum())
    # As many of the latest earlier events show how often an id is usually new.
    earlier = np.random.default_rng(0).permutation(np.flatnonzero(~log.is_new))
    earlier = earlier[np.argsort(log.times[earlier], kind="stable")]
    older, latest = np.split(earlier, [max(len(earlier) - count, len(earlier) // 2)])
    shares = {}
    for role, ids in ("user", owners(log.histories.lengths)), ("item", log.histories.values):
        shares[role] = float(np.isin(ids[log.is_new], ids[earlier], invert=True).mean())
        expected = float(np.isin(ids[latest], ids[older], invert=True).mean())
        expected = max(expected, usual.new_ids.get(role, 0))
        if count >= _FEWEST and shares[role] > expected + _MOST_EXTRA_NEW_IDS:
            notices.warn(
                f"In {shares[role]:.0%} of the new events, {getattr(log.columns, role)!r} is an id "
                f"that no earlier event has, where {expected:.0%} is usual. Have the ids been "
                "renamed? If that is a mistake, mend the file and retrain from the same run."
            )
    return shares


def affinity(model: Recommender, split: Split) -> Mean | None:
    """Measures whether the held-out items go with their own users rather than with other users.

    This is the AUC of each user's own item against the other users' items, scaled so that it is at
    most 1. For shuffled events it is about 0, however well the model knows what is popular.

    Returns:
        None if the model knows too few of the users and their items.
    """
    relevant = filtered(split.relevant, model.has_vector[split.relevant.values])
    has_item = relevant.lengths > 0
    users = split.users[has_item][:_MOST_AFFINITY_USERS]
    items = relevant.values[starts_of(relevant.lengths)[has_item]][:_MOST_AFFINITY_USERS]
    if len(users) < _FEWEST:
        return None
    scores = model.user_queries(users) @ model.item_vectors[items].T
    return Mean.of(np.sign(scores.diagonal()[:, None] - scores).mean(1))


def compare(
    previous: Recommender, retrained: Recommender, log: Log, split: Split, usual: Usual
) -> Verdict:
    """Decides which weights a retrain keeps, and warns of what it has found.

    Args:
        previous: The model that the retrain started from.
        retrained: The model of its best epoch.
        log: All events.
        split: Says which of them are held out, and were not trained on.
        usual: From the previous run.
    """
    previous = with_events(previous, log, split.training)
    looks_shuffled = _check_affinity(affinity(previous, split), usual.affinity)
    held_out = split.users, split.relevant, VALIDATION_K, False
    of_previous, _ = previous.figures_by_user(*held_out)
    new_items = log.histories.values[log.is_new & split.is_training]
    new_counts = np.bincount(new_items, minlength=len(log.items))
    retrained = dataclasses.replace(retrained, counts=new_counts)
    of_retrained, of_popular = retrained.figures_by_user(*held_out)
    ndcg = [figures[:, NAMES.index("ndcg")] for figures in (of_previous, of_retrained, of_popular)]
    reason = _reason_to_keep_previous(ndcg[0], ndcg[1], ndcg[2], looks_shuffled)
    if reason is not None:
        notices.warn(f"The previous model is kept, since {reason}")
    if reason is not None and looks_shuffled:
        notices.warn(
            "The new events are set aside. They keep their items out of their users' lists, but "
            "change nothing else. If they are sound, give their file to the next retrain again."
        )
    return Verdict(means_of(of_previous), reason is not None, looks_shuffled)


def _check_affinity(today: Mean | None, usual: Mean | None) -> bool:
    """Warns if the new events look shuffled, and returns whether they do."""
    if today is None or usual is None:
        return False
    chance = _AFFINITY_STANDARD_ERRORS * math.hypot(today.error, usual.error)
    if today.value >= min(_LEAST_SHARE_OF_AFFINITY * usual.value, usual.value - chance):
        return False
    notices.warn(
        "The new events' items do not go with their users, as if they were shuffled: the previous "
        "model tells a user's own item from other users' items with an AUC of "
        f"{(1 + today.value) / 2:.2f}, where {(1 + usual.value) / 2:.2f} is usual."
    )
    return True


def _reason_to_keep_previous(
    previous: Floats, retrained: Floats, popular: Floats, looks_shuffled: bool
) -> str | None:
    """Takes each user's NDCG under both models, and under the new events' most popular items."""
    title = f"NDCG@{VALIDATION_K}"
    lead = Mean.of(previous - retrained)
    if lead.value > (0 if looks_shuffled else _STANDARD_ERRORS * lead.error):
        return (
            f"it is better on the held-out events: its {title} is {previous.mean():.4f}, and the "
            f"retrained one's {retrained.mean():.4f}."
        )
    # On shuffled events, forgetting everything but popularity looks like progress.
    gain = Mean.of(retrained - popular)
    if looks_shuffled and gain.value <= _STANDARD_ERRORS * gain.error:
        return (
            f"retraining found nothing in the new events: the retrained model's {title} is "
            f"{retrained.mean():.4f}, and that of their most popular items {popular.mean():.4f}."
        )
    return None
