import numpy as np
import pytest

from oarlock.models.schema import NumericFeature
from tests.data.tables import cells

PIECES = 32


def test_positions_follow_ranks_and_are_flat_past_the_ends():
    sample = {"c": cells(np.exp(np.linspace(0, 30, 1601)))}
    feature = NumericFeature.fit(sample, "c", PIECES)
    np.testing.assert_allclose(
        feature.encode(sample, [], PIECES), np.linspace(0, PIECES, 1601), atol=0.15
    )
    found = feature.encode({"c": cells([-1e9, 1e99, None, "oops"])}, [], PIECES)
    np.testing.assert_array_equal(found, [0, PIECES, np.nan, np.nan])


@pytest.mark.parametrize("rare", [-5, 5])
def test_a_dominant_value_is_set_apart_from_its_neighbour(rare):
    feature = NumericFeature.fit({"c": cells([0] * 98 + [rare, 100 * rare, None])}, "c", PIECES)
    assert np.ptp(feature.encode({"c": cells([0, rare])}, [], PIECES)) >= 1
