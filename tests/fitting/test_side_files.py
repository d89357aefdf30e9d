import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import oarlock as ol
from oarlock.cli import main
from oarlock.data.in_memory import as_chunk

#: Most users occur once or never, so only the side file can tell of them.
USERS = pa.table(
    {
        "User": np.arange(5000),
        "plan": ["free", "team"] * 2500,
        "name": ["a", "b", "c", "d", "e"] * 1000,
        "secret": [f"private{n}" for n in range(5000)],
    }
)
ITEMS = pa.table(
    {"item": list("abcd"), "price": ["$1,000", "$2", "$3,000", "$4"], "name": list("xxyy")}
)


def clicks(rows, seed):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(0, 5000, rows), rng.integers(0, 4, rows)
    clicked = 3 * (user % 2) - 2 + item % 2 > rng.logistic(size=rows)
    return pa.table({"user": user, "item": np.array(list("abcd"))[item], "clicked": clicked})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    pyarrow.csv.write_csv(clicks(2000, 0), folder / "log.csv")
    pyarrow.csv.write_csv(USERS, folder / "users.csv")
    pyarrow.parquet.write_table(ITEMS, folder / "items.parquet")
    with pytest.raises(SystemExit, match="0"):
        main(command(folder, folder / "run"))
    return folder


def command(folder, out):
    sides = [f"--join={folder}/users.csv", f"--join={folder}/items.parquet", "--ignore=secret"]
    return [
        "train",
        f"{folder}/log.csv",
        "--label=clicked",
        *sides,
        "--model=linear",
        f"--out={out}",
    ]


def test_a_request_needs_only_the_ids_and_scores_as_the_joined_row(oarlock, folder, tmp_path):
    oarlock("export", folder / "run", "--out", tmp_path / "export")
    assert "private" not in (tmp_path / "export" / "export.json").read_text()
    model, rows = ol.load(tmp_path / "export"), clicks(300, 1)
    schema = model.schema
    assert {"plan", "price", "user.name", "item.name"} <= set(schema.columns)
    assert sorted(schema.request_columns) == ["item", "user"]
    assert model.evaluate(rows)["auc"] > 0.8

    users = USERS.take(rows["user"]).rename_columns({"name": "user.name"})
    items = ITEMS.take([ord(x) - ord("a") for x in rows["item"].to_pylist()])
    whole = users.to_pydict() | items.rename_columns({"name": "item.name"}).to_pydict()
    encoded = schema.encode(as_chunk(whole, schema.columns, (), schema.notations))
    expected = schema.head.predict(model.outputs(encoded))
    pyarrow.csv.write_csv(rows, tmp_path / "rows.csv")
    for given in rows, rows.to_pylist(), tmp_path / "rows.csv":
        np.testing.assert_allclose(model.predict(given), expected, atol=1e-6)


def test_ids_without_a_match_are_counted_and_said(oarlock, folder, tmp_path):
    (tmp_path / "rows.csv").write_text("user,item\n7,a\n9000,a\n9000,b\n,b\n")
    said = oarlock(
        "predict", folder / "run", tmp_path / "rows.csv", "--out", tmp_path / "o.csv"
    ).err
    assert "'user': 2 of 4 values, such as '9000', have no row in users.csv" in said


def test_a_retrain_adds_and_replaces_rows_and_keeps_the_others(folder):
    newer = {"user": [0, 6000], "plan": ["team"] * 2, "name": ["a"] * 2}
    model = ol.fit(clicks(300, 2), init_from=folder / "run", join=newer)
    changed, new, team, free = model.predict({"user": [0, 6000, 4995, 4990], "item": "a"})
    assert min(changed, new, team) > 0.6 > 0.3 > free
    with pytest.raises(ValueError, match="has no column 'plan'"):
        ol.fit(clicks(300, 2), init_from=folder / "run", join={"user": [1], "name": ["a"]})
    with pytest.raises(ValueError, match="no side table that"):
        ol.fit(clicks(300, 2), init_from=folder / "run", join={"shop": [1], "town": ["a"]})


def test_a_run_resumes_only_with_the_same_side_files(oarlock, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert "Resuming" in oarlock(*command(copy, copy / "run")).out
    pyarrow.csv.write_csv(USERS[1:], copy / "users.csv")
    assert "is not the side data" in oarlock(*command(copy, copy / "run"), status=2).err


@pytest.mark.parametrize(
    ("join", "message"),
    [
        ({"user": [1, 2, "1.0"], "age": [3, 4, 5]}, "has the 'user' '1' more than once"),
        ({"id": [1], "age": [3]}, "shares no column"),
        ({"user": [1], "item": ["a"], "age": [3]}, "shares 'user', 'item' with the rows"),
        ({"clicked": [True], "age": [3]}, "joined on the label"),
        ({"user": ["u1"], "age": [3]}, "No 'user' of the rows is in"),
        ({"user": [1]}, "nothing to join"),
        ([ITEMS, ITEMS], "2 side files are joined on 'item'"),
        ([{"user": None, "age": 3}], "no row with a 'user'"),
    ],
)
def test_what_cannot_be_joined_is_refused(join, message):
    with pytest.raises(ValueError, match=message):
        ol.fit(clicks(100, 0), "clicked", join=join)
