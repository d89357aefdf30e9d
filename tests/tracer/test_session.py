"""Tracing a trainer's steps by setting OARLOCK_TRACE."""

import json
import re

import pytest

from oarlock.training import load_batch
from tests.processes import launch
from tests.training import models


def test_the_environment_variable_traces_without_changing_results(tmp_path, monkeypatch, capsys):
    batches, seen = models.line_batches([4] * 5), []
    monkeypatch.setenv("OARLOCK_TRACE", r"max-abs every=2 level=0 include=params\[|^batch")
    trainer = models.line(folder=tmp_path)
    trainer.train(batches, epochs=1, hooks=[models.hook(after_step=lambda i, _: seen.append(i))])
    models.assert_close(trainer.params["w"], models.descend(batches)[0])
    assert seen == [1, 2, 3, 4, 5]
    lines = list(map(json.loads, (tmp_path / "trace/trace.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == [1, 3, 5]
    assert lines[1]["stats"]["batch['x']"] == {"max-abs": abs(batches[2]["x"]).max()}
    weights = lines[2]["stats"]["state.params['w']"]["max-abs"]
    assert weights == pytest.approx(abs(models.descend(batches[:4])[0]).max(), 1e-5)
    names = {path.name.split(".")[0] for path in (tmp_path / "trace").iterdir()}
    assert names == {"trace", "report", "heat_map", "events"}

    monkeypatch.setenv("OARLOCK_TRACE", "1")
    models.line().train(batches, steps=1)
    assert re.search(r"Step 1: 0 of \d+ tensors have a NaN", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nrom", r"neither a mode \(nan-inf, norm.*names mode, statistics"),
        ("level=high", "cannot read 'level=high'"),
        ("summary statistics=norm,var", "'variance'"),
        ("every=0", "between 1 and"),
        ("include='a", "quotation"),
    ],
)
def test_a_bad_environment_variable_is_refused(monkeypatch, text, message):
    monkeypatch.setenv("OARLOCK_TRACE", text)
    with pytest.raises(ValueError, match=f"In OARLOCK_TRACE: .*{message}"):
        models.line()


def test_two_processes_trace_and_diagnose_together(tmp_path, monkeypatch):
    code = """
    import jax, numpy as np, optax, oarlock as ol

    def loss(params, batch, key):
        return jax.numpy.log(batch["x"]) * params

    rank = jax.process_index()
    trainer = ol.Trainer(loss, np.ones(()), optax.sgd(0.1), folder="run", feed="per_process")
    try:
        trainer.train([{"x": np.float32([x, 3 + rank])} for x in (1, 0.5 - rank)], epochs=1)
    except FloatingPointError as error:
        open(f"{rank}.txt", "w").write(str(error))
    """
    monkeypatch.setenv("OARLOCK_TRACE", "max-abs per_shard level=0 include=batch")
    launch(code, cwd=tmp_path)
    first, second = ((tmp_path / f"{rank}.txt").read_text() for rank in range(2))
    assert first == second
    assert re.search(r"log at \S*script.py:5\n.*\n.*shard 1; index \[2\]", first)
    assert load_batch(tmp_path / "run/bad-batch-2-process-1.npz")["x"].tolist() == [-0.5, 4]
    lines = (tmp_path / "run/trace/trace.jsonl").read_text().splitlines()
    assert [json.loads(line)["stats"]["batch['x']"]["max-abs"] for line in lines] == [[3, 4]] * 2
