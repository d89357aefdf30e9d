import json
import re
from pathlib import Path

import pytest

import oarlock as ol
from oarlock.cost import host
from oarlock.cost.devices import _local
from tests.cli.clicks import write_clicks
from tests.cost.helpers import CPU

JOB = """batch_size = 4096
model = "fm"
[[tables]]
name = "<b>user"
rows = 100_000_000
dim = 128
count = 2
[[tables]]
name = "genre"
rows = 20
dim = 16
ids_per_example = 3
optimizer = "SGD"
"""


@pytest.fixture(autouse=True)
def _uncalibrated(monkeypatch, tmp_path):
    monkeypatch.setattr(_local, "local_hardware", lambda: CPU)
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB)


@pytest.fixture
def plan(oarlock):
    return lambda *arguments: json.loads(oarlock("plan", *arguments, "--json").out)


def test_a_list_of_tables(oarlock, plan):
    found = plan("job.toml", "--hardware=h100", "--devices=8")
    assert (found["fits"], found["fewest_devices"], found["comparison"]) == (True, 3, None)
    assert found["table_bytes"] == pytest.approx(2 * 10**8 * 128 * 8 / 8, rel=1e-6)
    parts = [found[f"{part}_time_s"] for part in ("compute", "tables", "exchange")]
    assert min(parts) > 0
    assert found["rows_per_s"] == pytest.approx(4096 / sum(parts))
    assert [table["name"] for table in found["tables"]] == ["<b>user0", "<b>user1", "genre"]
    text = oarlock("plan", "job.toml", "--hardware=h100", "--devices=8", "--memory=20").out
    assert "8 x h100, batch 4,096: it does not fit." in text
    assert re.findall(r"It fits with (.*) \(", text) == [
        "11 devices",
        "row-wise Adagrad",
        "16-bit tables",
    ]


def test_a_sweep(oarlock, plan):
    options = "job.toml", "--hardware=v5e,h200", "--devices=2", "--devices=16"
    plans = plan(*options, "--html=out/plan.html")["plans"]
    assert [(p["hardware"], p["devices"], p["fits"]) for p in plans] == [
        ("tpu-v5e", 2, False),
        ("tpu-v5e", 16, True),
        ("h200", 2, True),
        ("h200", 16, True),
    ]
    assert Path("out/plan.html").read_text().count("<circle") == 3 + 4
    Path("<i>.toml").write_text("flops_per_s = 1e12\nmemory_bytes = 1e9\nmemory_bytes_per_s = 1e11")
    text = oarlock(
        "plan", "job.toml", "--hardware=<i>.toml", "--sweep", "--batch-size=1", "--html=p"
    ).out
    assert re.search(r"<i> +1 +205 GB +does not fit", text)
    assert "<i>" not in Path("p").read_text()


def test_data_and_the_run_on_it(oarlock, plan):
    write_clicks(Path("clicks.csv"), 600, seed=0)
    Path("small.toml").write_text('model = "fm"\nmembers = 1\nepochs = 6\ncrosses = false')
    options = "clicks.csv", "--config=small.toml"
    oarlock("train", *options, "--label=clicked", "--out=run", "--profile")
    before, after = plan(*options), plan("run")
    assert before | {"comparison": None} == after | {"comparison": None}

    profile, comparison = ol.profiler.read("run"), after["comparison"]
    assert comparison["busy"]["predicted_s"] == pytest.approx(after["step_time_s"])
    measured = {pair["name"]: pair["measured_s"] for pair in comparison["parts"]}
    assert measured["tables"] == pytest.approx(profile.mean_step.tables_us / 1e6)
    assert sum(measured.values()) == pytest.approx(profile.mean_step.time_us / 1e6)
    assert "Predicted    Measured" in oarlock("plan", "run/config.toml", "--hardware=h100").out

    wider = re.sub(r"dim = \d+", "dim = 200", Path("run/config.toml").read_text())
    Path("run/wider.toml").write_text(wider)
    changed = plan("run/wider.toml")
    assert (changed["tables"][0]["dim"], changed["comparison"]) == (201, None)
    assert "--label is for data" in oarlock("plan", "run", "--label=site", status=2).err

    next(Path("run").rglob("*.xplane.pb")).write_bytes(b"junk")
    assert "profile is not compared" in oarlock("plan", "run").err
    assert "neither an .xplane.pb" in oarlock("plan", "run", "--profile=run", status=2).err


def test_training_refuses_what_cannot_fit(oarlock, monkeypatch):
    write_clicks(Path("clicks.csv"), 300, seed=0)
    Path("wide.toml").write_text("hidden = [8192, 8192]\nmembers = 1")
    monkeypatch.setattr(host, "memory_bytes", lambda with_swap=False: 10**8)
    options = "clicks.csv", "--label=clicked", "--out=run", "--config=wide.toml"
    error = oarlock("train", *options, status=2).err
    assert re.search(r"needs [\d.]+ GB of memory .*dense model.* has 100 MB", error)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows = 20", "rows = 0", "Table 'genre': rows must be between 1 and"),
        ("rows = 20", "rows = 10_000_000_000", "Table 'genre': rows must be between"),
        ("dim = 16", "dim = -4", "Table 'genre': dim must be between"),
        ("dim = 16", "", r"it must give tables\[1\].dim"),
        ("dim = 16", "dims = 16", "Did you mean 'dim'"),
        ("= 3", "= -3", "'genre': ids_per_example must be between"),
        ("= 3", "= 100_000_000", "'genre'.* ids"),
        ("4096", "0", "batch_size is 0"),
        ("count = 2", "count = 4096", "4,097 tables, over the limit"),
        ('"genre"', '"<b>user1"', "two tables are named"),
        ("SGD", "lion", "optimizer must be one of .*'rowwiseadagrad'"),
        ('"fm"', '"gpt"', "model must be one of"),
        ("model", "format_version = 2\nmodel", "format version 2"),
        ("count = 2", "count =", "is not UTF-8 TOML"),
        (JOB, "dim = 8", "does not tell how large the tables are"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_job_is_refused_by_name(oarlock, old, new, message):
    Path("job.toml").write_text(JOB.replace(old, new))
    assert re.search(message, oarlock("plan", "job.toml", "--hardware=h100", status=2).err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job.toml --hardware=h1000", "tpu-v4, tpu-v5e, tpu-v5p, tpu-v6e, a100, h100, h200"),
        ("job.toml --hardware=absent.toml", "absent.toml: No such file"),
        ("job.toml --devices=0", "--devices takes numbers from 1"),
        ("job.toml --devices=8,many", "got 'many'"),
        ("job.toml --devices=8192", "without an example"),
        ("job.toml --memory=0", "--memory"),
        ("job.toml clicks.csv", "give it alone"),
        ("absent.toml", "absent.toml: No such file"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_wrong_arguments_are_refused(oarlock, arguments, message):
    assert message in oarlock("plan", *arguments.split(), status=2).err
