import itertools

import numpy as np
import pytest

from oarlock.cost.traffic import Popularity


def test_distinct_ids_are_those_of_draws():
    rng = np.random.default_rng(0)
    for rows, skew in itertools.product((50, 100_000), (0, 1.05, 1.5)):
        weights = np.arange(1.0, rows + 1) ** -skew
        draws = rng.choice(rows, (20, 5000), p=weights / weights.sum())
        expected = np.mean([len(set(batch)) for batch in draws])
        for popularity in Popularity.zipf(rows, skew), Popularity.counted(rng.permutation(weights)):
            assert popularity.distinct(5000) == pytest.approx(expected, rel=0.03)
