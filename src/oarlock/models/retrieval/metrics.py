"""Measures lists of recommended items against those that users went on to have."""

import numpy as np
from numpy.typing import ArrayLike

from oarlock._base.bags import Bags, owners, starts_of
from oarlock._base.types import HostArray
from oarlock.data.cells import Floats

TITLES = {"recall": "Recall", "ndcg": "NDCG", "hit_rate": "Hit rate"}
NAMES = tuple(TITLES)


class RetrievalMetrics:
    """Measures ranked lists of ids. Pass the class itself as a trainer's `metrics`.

    Example:
        >>> import oarlock as ol
        >>> metrics = ol.training.RetrievalMetrics()
        >>> metrics.update(recommended=[[4, 2, 9], [1, 5, 3]], relevant=[9, 7])
        >>> metrics.result()
        {'recall': 0.5, 'ndcg': 0.25, 'hit_rate': 0.5}
    """

    def __init__(self) -> None:
        self._users = 0
        self._sums = np.zeros(len(NAMES))

    def update(self, recommended: ArrayLike, relevant: ArrayLike | Bags) -> None:
        """Adds some users.

        Args:
            recommended: [users, k] distinct ids for each, the best first, as `top_k` gives them.
            relevant: The true id of each user, or `Bags` with any number of distinct ones. A user
                who has none does not count.

        Raises:
            ValueError: If the shapes do not agree.
        """
        recommended = np.asarray(recommended)
        if not isinstance(relevant, Bags):
            relevant = Bags(relevant, np.ones(np.shape(relevant)[:1], int))
        values, lengths = np.asarray(relevant.values), np.asarray(relevant.lengths)
        is_matched = lengths.shape == recommended.shape[:1] and values.shape == (lengths.sum(),)
        if recommended.ndim != 2 or not is_matched:
            raise ValueError(
                "RetrievalMetrics needs [users, k] recommended ids, and an id or a bag for each "
                f"user. It got the shapes {recommended.shape} and {values.shape}."
            )
        figures = figures_by_user(recommended, Bags(values, lengths))
        self._users += len(figures)
        self._sums += figures.sum(0)

    def result(self) -> dict[str, float | None]:
        """Computes the means over all users so far, or None for each if there are none.

        Returns:
            `recall`, the share of a user's relevant ids that are in the list; `ndcg`, in which a
            hit at rank r gains 1 / log2(r + 1), over the gain of the best list of that length; and
            `hit_rate`, the share of users who have a hit.
        """
        means = [total / self._users if self._users else None for total in self._sums.tolist()]
        return dict(zip(NAMES, means, strict=True))


def figures_by_user(recommended: HostArray, relevant: Bags) -> Floats:
    """Returns a row with the metrics of `NAMES` for each user who has a relevant id."""
    values, lengths = relevant.values, relevant.lengths
    # With the ids numbered afresh, one integer stands for a user and an id of any type.
    _, numbers = np.unique(np.concatenate([recommended.ravel(), values]), return_inverse=True)
    given = numbers[: recommended.size].reshape(recommended.shape)
    firsts = starts_of(np.full(len(lengths), len(numbers)))
    is_hit = np.isin(firsts[:, None] + given, firsts[owners(lengths)] + numbers[given.size :])
    is_hit, lengths = is_hit[lengths > 0], lengths[lengths > 0]
    gains = 1 / np.log2(np.arange(recommended.shape[1]) + 2)
    ideal = np.cumsum(gains)[np.minimum(lengths, len(gains)) - 1]
    hits = is_hit.sum(1)
    return np.column_stack([hits / lengths, is_hit @ gains / ideal, hits > 0])


def means_of(figures: Floats) -> dict[str, float]:
    """Averages the rows of `figures_by_user`, of which there must be some."""
    return dict(zip(NAMES, figures.mean(0).tolist(), strict=True))
