"""What a run's page is drawn from, against the raw cells and against plain counting."""

import numpy as np
import pyarrow as pa
import pytest

from oarlock.data._cells import TEXT, Cells
from oarlock.data._piles import Piles
from oarlock.data._shelf import Shelf
from oarlock.fitting.report import _curves, _measuring
from oarlock.fitting.report._columns import Columns
from oarlock.fitting.report._findings import Rates
from oarlock.models.schema._crosses import Cross
from oarlock.models.schema._curves import Curve, Popularity
from oarlock.models.schema._declared import Declaration, Declared
from oarlock.models.schema._labels import Binary, Classes, Quantity
from oarlock.models.schema._schema import Schema
from oarlock.models.schema._views import Category, Number

CLICK = Binary("y", "0", "1")
CHOICES = {
    "shop": ["a", "b", "new", None],
    "gapless": ["a", "new", None],
    "hashed": ["a", "b", None],
    "price": ["1", "2.5", "7", None],
    "old": ["1", "9", None],
    "tags": ["a|b", "b", "a|new", None],
    "word": ["a", "new", None],
}
RNG = np.random.default_rng(0)
CELLS = {name: RNG.choice(np.array(own, object), 300) for name, own in CHOICES.items()}


def chunk(cells):
    return {name: Cells.of(pa.array(own, TEXT)) for name, own in cells.items()}


def encoded(schema, cells):
    arrays = schema.encode(chunk(cells))
    records = np.empty(300, [(name, x.dtype, x.shape[1:]) for name, x in arrays.items()])
    for name, array in arrays.items():
        records[name] = array
    return records


@pytest.fixture(scope="module")
def schema():
    views = [
        Category("shop", ["a", None, "b"]),
        Category("gapless", ["a"]),
        Category("hashed", [], buckets=1000),
        Number("old", [5], has_missing=True),
        Category("tags", ["a", "b"], slots=2),
        Declared(Declaration(kind="vocabulary", key="word", values=["a"], oov_buckets=2), 1),
        Declared(Declaration(kind="crossed", keys=["left", "right"], buckets=50), 1),
    ]
    CELLS.update(left=CELLS["shop"], right=CELLS["word"])
    plain = Schema(CLICK, views, [Curve("price", [1, 3, 7]), Popularity(0, [0, 5, 9, 32])])
    ids, _, positions = plain.parts(chunk(CELLS))
    factors = [(0, 1), (7, 4)], [(1, 1), (2, 1)], [(8, 2), (3, 1)]
    return plain.replace(
        crosses=[Cross.fit(own, plain.fields(ids, positions), 0) for own in factors]
    )


def test_a_shuffled_column_is_encoded_as_its_shuffled_cells_would_be(schema):
    columns, records = Columns(schema), encoded(schema, CELLS)
    assert set(columns.names) == {*CHOICES, "left and right"}
    for name in columns.names:
        moved = {own: np.roll(CELLS[own], 1) for own in name.split(" and ")}
        swapped = columns.swapped(name, records, np.roll(records, 1))
        assert records.tobytes() != swapped.tobytes() == encoded(schema, CELLS | moved).tobytes()


def test_rates_are_those_of_the_cells_or_are_not_known(schema):
    def share(name, *values):
        return np.mean([cell in values for cell in CELLS[name]])

    records = encoded(schema, CELLS)
    expected = {name: Rates(share(name, None), share(name, "new", "a|new")) for name in CHOICES}
    expected |= {"gapless": Rates(None, share("gapless", None, "new")), "absent": Rates()}
    assert {name: Columns(schema).rates(name, records, False) for name in expected} == expected


def test_roc_and_calibration_weigh_rows_and_keep_ties_together():
    logits, labels = np.float32([[2], [0], [0], [-1]]), np.float32([1, 0, 1, 0])
    scored = logits, labels, np.array([1.0, 1, 3, 1])
    (roc,) = _curves.rocs(CLICK, *scored)
    assert roc.points == [(0, 0), (0, 0.25), (0.5, 1), (1, 1)]
    assert (roc.auc, roc.share) == pytest.approx((6.5 / 8, 4 / 6))
    low, high = _curves.calibration(CLICK, *scored)
    assert (low.rows, low.actual, high.rows, high.actual) == (3, 0.6, 1, 1)
    assert low.predicted == pytest.approx((2 + 1 / (1 + np.e)) / 5)


def test_a_thinned_roc_keeps_its_area():
    scores = RNG.normal(size=(20_000, 1))
    labels = RNG.random(20_000) < 1 / (1 + np.exp(2 - scores[:, 0]))
    (roc,) = _curves.rocs(CLICK, scores, labels, np.ones(20_000))
    x, y = np.transpose(roc.points)
    assert len(x) <= 200 and np.trapezoid(y, x) == pytest.approx(roc.auc, abs=1e-3)


def test_classes_and_quantities():
    scored = np.log([[6, 3, 1], [1, 8, 1], [1, 8, 1]]), np.float32([1, 1, 0]), np.ones(3)
    label = Classes("y", ["a", "b", "never"])
    assert [(own.name, own.auc) for own in _curves.rocs(label, *scored)] == [
        ("b", 0.25),
        ("a", 0.25),
    ]
    (only,) = _curves.calibration(label, *scored)
    assert (only.predicted, only.actual) == pytest.approx((2.2 / 3, 1 / 3))

    label, scored = (
        Quantity("y", 100, 10),
        (np.float32([[0], [1]]), np.float32([-1, 3]), np.ones(2)),
    )
    assert _curves.rocs(label, *scored) == []
    bins = _curves.calibration(label, *scored)
    assert [(own.predicted, own.actual) for own in bins] == [(100, 90), (110, 130)]


def test_a_sample_is_capped_and_from_all_over_a_sorted_file(monkeypatch):
    monkeypatch.setattr("oarlock.data._piles.PILE_BYTES", 2**15)
    monkeypatch.setattr(_measuring, "_SAMPLE_ROWS", 1000)
    piles, rows = Piles(shelf := Shelf(), 10_000, None), np.arange(10_000)
    piles.add({"row": rows, "weight": rows % 2}, np.ones(10_000, bool))
    sample = _measuring._sample(piles, range(len(piles.sizes)))["row"]
    shelf.close()
    assert len(piles.sizes) > 2 and len(set(sample)) == 1000 and (sample % 2).all()
    assert sample[:300].mean() == pytest.approx(5000, rel=0.1)
