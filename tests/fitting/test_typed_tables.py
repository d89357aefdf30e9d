"""A table as people type it, or as a stream, gives the model of the clean one."""

import dataclasses

import duckdb
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import oarlock as ol
from oarlock.models.ranking import model as ready_model

RNG = np.random.default_rng(0)
CLEAN = pd.DataFrame(
    {
        "price": RNG.integers(500, 1500, 600),
        "day": pd.Timestamp("2024-05-01") + pd.to_timedelta(RNG.integers(0, 20, 600), "D"),
        "country": RNG.choice(["DE", "FR", "NB"], 600),
        "tags": [list(map(str, RNG.choice(["a", "b", "c"], 2))) for _ in range(600)],
    }
)
CLEAN["y"] = (CLEAN["country"] == "NB") ^ (CLEAN["price"] > 1300)
TYPED = CLEAN.assign(
    price=CLEAN["price"].map("${:,}".format),
    day=CLEAN["day"].dt.strftime("%d/%m/%Y"),
    country=CLEAN["country"].replace("NB", "NA"),
    tags=CLEAN["tags"].map(str),
)
SETTINGS = {"label": "y", "model": "linear", "epochs": 1, "crosses": False}


def stream(frame):
    """Can be read only once."""
    table = pa.Table.from_pandas(frame)
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(250))


@pytest.fixture(scope="module")
def clean():
    return ol.fit(stream(CLEAN), **SETTINGS)


def test_a_typed_file_gives_the_clean_model_which_goes_on_reading_it_so(clean, tmp_path):
    TYPED.to_csv(tmp_path / "typed.csv", index=False)
    model = ol.fit(tmp_path / "typed.csv", **SETTINGS)
    expected = clean.predict(CLEAN)
    np.testing.assert_array_equal(model.predict(TYPED), expected)
    assert model.evaluate(tmp_path / "typed.csv") == clean.evaluate(CLEAN)

    # On its own, 02/05/2024 would be ambiguous.
    model.export(tmp_path / "export")
    row = int(np.flatnonzero(TYPED["day"] == "02/05/2024")[0])
    served = ol.serving.load(tmp_path / "export").predict(TYPED.to_dict("records")[row])
    np.testing.assert_allclose(served, expected[row], rtol=1e-5)
    # A model keeps the notations that it was trained with.
    assert clean.predict(TYPED).tolist() != expected.tolist()


def test_predict_and_the_reader_take_any_arrow_stream(clean):
    expected = clean.predict(CLEAN)
    with duckdb.connect() as connection:
        for make in stream, lambda frame: connection.from_arrow(pa.Table.from_pandas(frame)):
            np.testing.assert_allclose(clean.predict(make(CLEAN)), expected, rtol=1e-5)
            (batch,) = ol.Reader(make(CLEAN), {"price": int}, 600, shuffle=False)()
            assert batch["price"].to_pylist() == CLEAN["price"].tolist()
    assert clean.predict(stream(CLEAN[:0].astype({"tags": str}))).shape == (0,)


def test_one_row_of_a_wide_model_is_not_padded_beyond_the_limit(clean, tmp_path, monkeypatch):
    CLEAN[:1].to_parquet(tmp_path / "row.parquet")
    expected = clean.predict(CLEAN)[:1]
    sizes = []

    def measure(network, batch):
        sizes.append(sum(leaf.size for leaf in jax.tree.leaves(batch)))
        return ready_model._apply(network, batch).mean(1)

    monkeypatch.setattr(ready_model, "_MAX_BATCH_NUMBERS", 10_000)
    monkeypatch.setattr(ready_model, "_ensemble_mean", jax.jit(measure))
    predicted = dataclasses.replace(clean).predict(tmp_path / "row.parquet")
    np.testing.assert_allclose(predicted, expected, rtol=1e-5)
    assert 0 < max(sizes) <= 10_000
