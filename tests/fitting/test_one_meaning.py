"""A value scores the same however it arrives: in training, in `predict` and in an export."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oarlock as ol

TOWNS = ["Zürich", "Land's End", "Oslo"]
GENRES = [["Comedy", "Drama"], ["a|b", "c"], ["a", "b", "c"], ["Drama"]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A table with a column of every kind, its model, and the folder of the model's export."""
    folder, rng, rows = tmp_path_factory.mktemp("meaning"), np.random.default_rng(0), 4000
    price, town, genres, user = (rng.integers(0, count, rows) for count in (40, 3, 4, 60))
    scores = rng.normal(0, 2, (10, 3))[price // 4, town] + genres + rng.normal(size=rows)
    columns = {
        "price": (0.1 + price * 0.37).astype(np.float32),
        "town": pa.array([TOWNS[n].encode() for n in town]),
        "when": [f"1998-04-{1 + n % 9:02}T{n % 24:02}:00:00" for n in range(rows)],
        "genres": [GENRES[n] for n in genres],
        "seen": [[f"i{item}" for item in rng.choice(50, 1 + n % 20)] for n in range(rows)],
        "zip": [f"{n:05}" for n in user],
        "key": 2**60 + 1 + 1000 * user,
        "stars": np.array([1, 2, 10])[np.digitize(scores, np.quantile(scores, [0.3, 0.7]))],
    }
    pq.write_table(table := pa.table(columns), folder / "t.parquet")
    model = ol.fit(folder / "t.parquet", "stars", task="multiclass", split="random", epochs=2)
    model.export(folder / "export")
    return table, model, folder


def scores(trained, **changes):
    table, model, folder = trained
    row = table.slice(0, 1).to_pylist()[0] | changes
    exported = ol.serving.load(folder / "export").probabilities(row)
    np.testing.assert_array_equal(exported, model.probabilities(row))
    return exported[0].tolist()


def test_a_table_scores_the_same_in_every_container(trained):
    table, model, folder = trained
    schema = model.schema
    assert "price" in {schema.column_of(f) for cross in schema.crosses for f, _ in cross.factors}
    frame, expected = table.to_pandas(), model.probabilities(folder / "t.parquet")
    for rows in table, frame, frame.to_dict("records"), table.to_pydict():
        np.testing.assert_allclose(model.probabilities(rows), expected, atol=1e-6)


def test_bytes_are_their_text(trained):
    for town in TOWNS:
        assert scores(trained, town=town) == scores(trained, town=town.encode())
        assert scores(trained, town=town) != scores(trained, town="nowhere")


def test_an_instant_is_the_same_in_every_spelling(trained):
    instant = dt.datetime(1998, 4, 1, 10)
    others = 891424800, 891424800.0, "891424800000", "1998-04-01T12:00+02:00", instant
    expected = scores(trained, when="1998-04-01T10:00:00")
    assert expected != scores(trained, when="banana")
    for other in *others, pd.Timestamp(instant), np.datetime64(instant):
        assert scores(trained, when=other) == expected


def test_a_set_has_no_order_and_an_item_stays_whole(trained):
    expected = scores(trained, genres="Comedy|Drama")
    for other in "Drama|Comedy", "Drama | Comedy", ["Drama", "Comedy"]:
        assert scores(trained, genres=other) == expected
    assert scores(trained, genres=["a|b", "c"]) != scores(trained, genres=["a", "b", "c"])
    items = next(x for x in trained[1].schema.categorical if x.column == "genres" and x.max_items)
    assert sorted(items.values) == ["Comedy", "Drama", "a", "a|b", "b", "c"]


def test_a_long_history_keeps_its_newest_items(trained):
    history = [f"i{item}" for item in range(50)]
    assert scores(trained, seen=history) == scores(trained, seen=history[-20:])
    assert scores(trained, seen=history) != scores(trained, seen=history[:20])


@pytest.mark.parametrize(("column", "kind"), [("zip", int), ("key", float)])
def test_ids_that_pandas_has_changed_are_warned_of_once(trained, column, kind):
    model = ol.serving.load(trained[2] / "export")
    frame = trained[0].slice(0, 100).to_pandas().astype({column: kind})
    with pytest.warns(UserWarning, match=f"'{column}'.* were read as numbers.*dtype=str"):
        model.predict(frame)
    # Warnings are errors in these tests.
    model.predict(frame)


def test_classes_have_the_labels_own_type(trained):
    table, fitted, folder = trained
    for model in fitted, ol.serving.load(folder / "export"):
        assert model.classes == [1, 2, 10]
        predicted = model.predict(table)
        assert predicted.dtype.kind == "i" and (predicted == table["stars"].to_numpy()).mean() > 0.6
