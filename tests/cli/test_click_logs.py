"""What click logs need of the command."""

import csv
import json

import numpy as np
import pyarrow.csv
import pytest

from tests.cli.clicks import write_clicks, write_criteo


def test_criteos_raw_form_trains_and_scores_without_its_label(oarlock, predict, tmp_path):
    write_criteo(tmp_path / "day_0", 3000, seed=0)
    flags = "--label=c0", "--model=linear", "--out", tmp_path / "run"
    out = oarlock("train", tmp_path / "day_0", *flags).out
    assert "Training on 3,000 rows" in out
    write_criteo(tmp_path / "day_1", 3000, seed=1)
    metrics = json.loads(oarlock("evaluate", tmp_path / "run", tmp_path / "day_1", "--json").out)
    assert metrics["auc"] > 0.65
    lines = (tmp_path / "day_1").read_text().splitlines(keepends=True)
    (tmp_path / "test.txt").write_text("".join(line[2:] for line in lines))
    np.testing.assert_array_equal(
        predict(tmp_path / "run", tmp_path / "test.txt"),
        predict(tmp_path / "run", tmp_path / "day_1"),
    )


def test_validates_on_the_latest_rows_and_warns_of_leaks(oarlock, tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        f"{y},2024-05-{1 + i % 10:02},{i},{y * rng.integers(1, 4)},{rng.integers(5)}\n"
        for i, y in enumerate(rng.integers(0, 2, 1000))
    ]
    (tmp_path / "t.csv").write_text("y,when,id,paid,site\n" + "".join(lines))
    flags = "--label=y", "--split-by=when", "--model=linear", "--epochs=1", "--profile"
    out = oarlock("train", tmp_path / "t.csv", *flags, "--out", tmp_path / "run").out
    assert "900 rows, and validating on 100 that are the latest by 'when'" in out
    warnings = [line.split()[1] for line in out.splitlines() if line.startswith("Warning")]
    assert warnings == ["'id'", "'paid'"]
    assert len(list(tmp_path.glob("run/plugins/profile/*/*.xplane.pb"))) == 1


def test_auc_by_group_is_the_mean_over_rows_of_each_groups_own(oarlock, predict, folder, tmp_path):
    clicked, _ = write_clicks(data := tmp_path / "t.csv", 600, seed=3)
    scores, sites = predict(folder / "run", data), pyarrow.csv.read_csv(data)["site"].to_numpy()
    expected = 0
    for site in set(sites):
        is_site = sites == site
        gaps = scores[is_site & clicked][:, None] - scores[is_site & ~clicked]
        expected += is_site.mean() * (np.sign(gaps).mean() + 1) / 2
    metrics = json.loads(oarlock("evaluate", folder / "run", data, "--group-by=site", "--json").out)
    assert (metrics["groups"], metrics["group_auc"]) == (8, pytest.approx(expected))


def test_kept_columns_are_copied_as_written_and_cannot_be_formulas(oarlock, folder, tmp_path):
    ids = ["007", "12.0", "NA", "-5", "=1+1", "@x", "-2+3"]
    rows = "".join(f"{text},s1,ad1,1,1\n" for text in ids)
    (tmp_path / "t.csv").write_text("=id,site,ad,hour,[red]noise\n" + rows)
    out = tmp_path / "p.csv"
    oarlock("predict", folder / "run", tmp_path / "t.csv", "--keep", "=id", "--out", out)
    kept = [row[0] for row in csv.reader(out.read_text().splitlines())]
    assert kept == ["'=id", *ids[:4], *("'" + text for text in ids[4:])]
