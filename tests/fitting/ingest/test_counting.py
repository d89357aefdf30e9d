"""Vocabularies, against Python's Counter."""

import collections

import numpy as np
import pyarrow as pa
import pytest

from oarlock.data.cells import TEXT, Cells
from oarlock.data.database import out_of_core
from oarlock.fitting.ingest._counting import TrainingColumns
from oarlock.models.schema import CategoricalFeature


@pytest.mark.parametrize("run_bytes", [2**25, 5000], ids=["in memory", "in the database"])
def test_counts_do_not_depend_on_where_they_are_added_up(monkeypatch, run_bytes):
    monkeypatch.setattr("oarlock.fitting.ingest._counting._RUN_BYTES", run_bytes)
    ranks = (3000 ** np.random.default_rng(0).random(5000)).astype(int)
    values = [None if rank == 5 else f"é{rank}" * (1 + rank % 3) for rank in ranks]
    chunks = [Cells.from_arrow(pa.array(values[i : i + 250], TEXT)) for i in range(0, 5000, 250)]
    expected = collections.Counter(values)
    in_order = sorted(expected, key=lambda value: (value is None, value))
    feature = CategoricalFeature("id", [])

    with out_of_core() as connection:
        training = TrainingColumns(
            read=lambda name: ((cells, None) for cells in chunks),
            rows=len(values),
            sample={},
            sample_weights=np.ones(0),
            connection=connection,
            min_count=3,
            max_values=1000,
        )
        ((fitted, counts),) = training.fit_vocabularies([feature])
        (commonest,) = training.commonest([feature], more=300)

    assert fitted.values == [value for value in in_order if expected[value] >= 3]
    assert counts.tolist() == [expected[value] for value in fitted.values]
    top = sorted(in_order, key=lambda value: -expected[value])[:300]
    assert commonest.values.to_pylist() == [value for value in in_order if value in top]
