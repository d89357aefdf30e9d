"""What a run's page is drawn from, against the raw cells and against plain counting."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from oarlock.data.cells import TEXT, Cells
from oarlock.data.record_store import RecordStore
from oarlock.data.scratch import ScratchFile
from oarlock.fitting.report import _measuring, _quality
from oarlock.fitting.report._encoded_columns import EncodedColumns
from oarlock.fitting.report._findings import Rates
from oarlock.models.heads import BinaryHead, MulticlassHead, RegressionHead
from oarlock.models.schema import (
    CategoricalFeature,
    Cross,
    Declaration,
    DeclaredFeature,
    Factor,
    FrequencyFeature,
    NumericFeature,
    Schema,
)

CLICK = BinaryHead("y", "0", "1")
CHOICES = {
    "shop": ["a", "b", "new", None],
    "gapless": ["a", "new", None],
    "hashed": ["a", "b", None],
    "price": ["1", "2.5", "7", None],
    "size": ["1", "9", None],
    "tags": ["a|b", "b", "a|new", None],
    "word": ["a", "new", None],
}
RNG = np.random.default_rng(0)
CELLS = {name: RNG.choice(np.array(values, object), 300) for name, values in CHOICES.items()}


def chunk(cells):
    return {name: Cells.from_arrow(pa.array(values, TEXT)) for name, values in cells.items()}


def encoded(schema, cells):
    arrays = schema.encode(chunk(cells))
    records = np.empty(300, [(name, x.dtype, x.shape[1:]) for name, x in arrays.items()])
    for name, array in arrays.items():
        records[name] = array
    return records


@pytest.fixture(scope="module")
def schema():
    categorical = [
        CategoricalFeature("shop", ["a", None, "b"]),
        CategoricalFeature("gapless", ["a"]),
        CategoricalFeature("hashed", [], buckets=1000),
        CategoricalFeature("size", ["1", "9", None]),
        CategoricalFeature("tags", ["a", "b"], max_items=2),
        DeclaredFeature(Declaration(kind="vocabulary", key="word", values=["a"], oov_buckets=2), 1),
        DeclaredFeature(Declaration(kind="crossed", keys=["left", "right"], buckets=50), 1),
    ]
    CELLS.update(left=CELLS["shop"], right=CELLS["word"])
    plain = Schema(
        CLICK, categorical, [NumericFeature("price", [1, 3, 7]), FrequencyFeature(0, [0, 5, 9, 32])]
    )
    ids, _, positions = plain.encode_features(chunk(CELLS))
    factors = [(0, 1), (7, 4)], [(1, 1), (2, 1)], [(8, 2), (3, 1)]
    levels = plain.discretize(ids, positions)
    crosses = [Cross.fit([Factor(*a), Factor(*b)], levels, prior_std=0) for a, b in factors]
    return dataclasses.replace(plain, crosses=crosses)


def test_a_shuffled_column_is_encoded_as_its_shuffled_cells_would_be(schema):
    columns, records = EncodedColumns(schema), encoded(schema, CELLS)
    assert set(columns.names) == {*CHOICES, "left and right"}
    for name in columns.names:
        moved = {column: np.roll(CELLS[column], 1) for column in name.split(" and ")}
        swapped = columns.swapped(name, records, np.roll(records, 1))
        assert records.tobytes() != swapped.tobytes() == encoded(schema, CELLS | moved).tobytes()


def test_rates_are_those_of_the_cells_or_are_not_known(schema):
    def share(name, *values):
        return np.mean([cell in values for cell in CELLS[name]])

    records = encoded(schema, CELLS)
    expected = {name: Rates(share(name, None), share(name, "new", "a|new")) for name in CHOICES}
    expected |= {"gapless": Rates(None, share("gapless", None, "new")), "absent": Rates()}
    assert {
        name: EncodedColumns(schema).rates(name, records, False) for name in expected
    } == expected


def test_roc_and_calibration_weigh_rows_and_keep_ties_together():
    logits, labels = np.float32([[2], [0], [0], [-1]]), np.float32([1, 0, 1, 0])
    scored = logits, labels, np.array([1.0, 1, 3, 1])
    (roc,) = _quality.roc_curves(CLICK, *scored)
    assert roc.points == [(0, 0), (0, 0.25), (0.5, 1), (1, 1)]
    assert (roc.auc, roc.share) == pytest.approx((6.5 / 8, 4 / 6))
    low, high = _quality.calibration(CLICK, *scored)
    assert (low.rows, low.actual, high.rows, high.actual) == (3, 0.6, 1, 1)
    assert low.predicted == pytest.approx((2 + 1 / (1 + np.e)) / 5)


def test_a_thinned_roc_keeps_its_area():
    scores = RNG.normal(size=(20_000, 1))
    labels = RNG.random(20_000) < 1 / (1 + np.exp(2 - scores[:, 0]))
    (roc,) = _quality.roc_curves(CLICK, scores, labels, np.ones(20_000))
    x, y = np.transpose(roc.points)
    assert len(x) <= 200 and np.trapezoid(y, x) == pytest.approx(roc.auc, abs=1e-3)


def test_classes_and_quantities():
    scored = np.log([[6, 3, 1], [1, 8, 1], [1, 8, 1]]), np.float32([1, 1, 0]), np.ones(3)
    label = MulticlassHead("y", ["a", "b", "never"])
    assert [(roc.name, roc.auc) for roc in _quality.roc_curves(label, *scored)] == [
        ("b", 0.25),
        ("a", 0.25),
    ]
    (only,) = _quality.calibration(label, *scored)
    assert (only.predicted, only.actual) == pytest.approx((2.2 / 3, 1 / 3))

    label, scored = (
        RegressionHead("y", 100, 10),
        (np.float32([[0], [1]]), np.float32([-1, 3]), np.ones(2)),
    )
    assert _quality.roc_curves(label, *scored) == []
    bins = _quality.calibration(label, *scored)
    assert [(x.predicted, x.actual) for x in bins] == [(100, 90), (110, 130)]


def test_a_sample_is_capped_and_from_all_over_a_sorted_file(monkeypatch):
    monkeypatch.setattr("oarlock.data.shuffling.PARTITION_BYTES", 2**15)
    monkeypatch.setattr(_measuring, "_MAX_SAMPLE_ROWS", 1000)
    file = ScratchFile()
    store = RecordStore(file, 10_000, None)
    rows = np.arange(10_000)
    store.add({"row": rows, "weight": rows % 2}, np.ones(10_000, bool))
    sample = _measuring.sample_rows(store, range(len(store.partition_sizes)))["row"]
    file.close()
    assert len(store.partition_sizes) > 2 and len(set(sample)) == 1000 and (sample % 2).all()
    assert sample[:300].mean() == pytest.approx(5000, rel=0.1)
