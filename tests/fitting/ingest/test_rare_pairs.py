import collections

import numpy as np

import oarlock as ol
from oarlock.data.cells import Cells
from oarlock.models.schema import CATEGORICAL, CROSSES, CountedCross, count_ids
from tests.fitting.ingest.jobs import job_for


def requests(usual_is_granted, rows=6000):
    """Each team has a few resources that it usually asks for."""
    rng = np.random.default_rng(0)
    team, is_usual = rng.integers(0, 300, rows), rng.random(rows) < 0.6
    resource = np.where(is_usual, 7 * team + rng.integers(0, 6, rows), rng.integers(0, 200, rows))
    logits = rng.normal(size=300)[team] + (3 * is_usual - 1.5 if usual_is_granted else 0)
    ids = {"team": team, "resource": resource % 200, "desk": rng.integers(0, 40, rows)}
    columns = {name: [f"v{n}" for n in values] for name, values in ids.items()}
    return columns | {"granted": logits > rng.logistic(size=rows)}


def counted_crosses(schema):
    return {
        schema.name_of_cross(cross): number
        for number, cross in enumerate(schema.crosses)
        if isinstance(cross, CountedCross)
    }


def test_pairs_that_tell_nothing_are_left_out():
    with job_for(requests(usual_is_granted=False), "granted") as job:
        assert not counted_crosses(job.first.schema)
        assert job.first.config.min_count == 2


def test_a_training_row_is_not_in_its_own_count_and_an_update_adds_its_rows():
    table = requests(usual_is_granted=True)
    with job_for(table, "granted", members=1) as job:
        assert job.first.config.min_count == 1
        schema = job.first.schema
        number = counted_crosses(schema)["the count of resource x team"]
        records = job.first.examples.training.read(0)
        pairs = list(map(tuple, records[CATEGORICAL][:, 1:]))
        counts = collections.Counter(pairs)
        expected = count_ids(np.array([counts[pair] - 1 for pair in pairs]))
        assert (records[CROSSES][:, number] - schema.cross_offsets[number] == expected).all()

        # After the final stage, a new row sees all rows.
        schema = job.final.schema
        chunk = {name: Cells.from_list(table[name]) for name in schema.columns}
        pairs = list(zip(table["resource"], table["team"], strict=True))
        counts = collections.Counter(pairs)
        ids = schema.encode(chunk)[CROSSES][:, number] - schema.cross_offsets[number]
        assert (ids == count_ids(np.array([counts[pair] for pair in pairs]))).all()


def test_counts_fall_into_doubling_ranges():
    assert count_ids(np.array([-1, 0, 1, 2, 3, 4, 10**9])).tolist() == [0, 0, 1, 2, 2, 3, 10]


def test_amazons_requests_in_8_bits_too(public_data, tmp_path):
    model = ol.fit(public_data / "amazon.train.csv.gz", "y")
    model.export(tmp_path / "int8", int8=True)
    exact, rounded = (
        x.evaluate(public_data / "amazon.test.csv.gz")["auc"]
        for x in (model, ol.load(tmp_path / "int8"))
    )
    assert exact >= 0.872
    assert 0 < abs(exact - rounded) <= 0.001
