import types

import numpy as np
import pyarrow as pa
import pytest

from oarlock.data.cells import TEXT
from oarlock.fitting._evidence import DataSummary, Evidence
from oarlock.fitting.ingest import _growth
from oarlock.fitting.ingest._counting import Vocabulary
from oarlock.models.schema import CategoricalFeature


@pytest.mark.filterwarnings("ignore:.*is at its limit")
def test_a_year_of_retrains_is_bounded_forgets_dead_ids_and_admits_new_ones():
    """Ads live for ten days. Some stay but take Sundays off, and each day has a flood of others."""
    limits = types.SimpleNamespace(min_count=2, max_values=150)
    feature, waiting = CategoricalFeature("ad", []), {}
    evidence = Evidence({"ad": np.zeros(1)}, DataSummary(rows=1))
    for day in range(365):
        live = {f"{start}-{n}": 100 for start in range(day - 9, day + 1) for n in range(5)}
        lasting = {f"lasting-{n}": 100 for n in range(20)}
        today = (
            {f"flood-{day}-{n}": 2 for n in range(300)} | live | (lasting if day % 7 < 6 else {})
        )
        found = Vocabulary(pa.array(today, TEXT), np.array(list(today.values())))
        tally = _growth._tally(feature, found)
        grown = _growth._grow_vocabulary(feature, evidence.counts["ad"], tally, waiting, limits)
        evidence = evidence.carried_over({"ad": _growth._old_ids(feature, grown)}, 7600)
        evidence = evidence.plus({"ad": _growth._tally(grown, found).id_counts}, 7600)
        feature = grown
        assert len(feature.values) <= 150
        assert {*live, *lasting} <= set(feature.values)
    starts = [int(value.split("-")[0]) for value in feature.values if value[0].isdigit()]
    assert 364 - min(starts) < 30
