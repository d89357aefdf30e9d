import pickle
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock._base.batches import checked, take
from oarlock.training import BinaryMetrics
from tests.fitting.ingest import dividing
from tests.processes import launch
from tests.training.models import assert_close, assert_equal, click_batches, clicks, contents


def test_two_processes_equal_one_with_any_feed_and_in_reading_files(tmp_path, monkeypatch):
    code = """
    import pathlib, pickle, pytest
    from oarlock._base.batches import checked, take
    from oarlock.training import BinaryMetrics
    from tests.fitting.ingest import dividing
    from tests.training.models import *

    rank, mesh, results = jax.process_index(), Mesh(jax.devices(), "x"), {}
    batches = click_batches([8, 4, 4])
    # 12 rows and 4, in batches of 4.
    shares = [take(checked(batches[0])[0], np.arange(4) + 4 * rank), *([] if rank else batches[1:])]
    logits = lambda params, batch: batch["vectors"]["item"] @ params["w"]
    feeds = {"global": batches, "broadcast": [] if rank else batches, "per_process": shares}
    for feed, data in feeds.items():
        options = {"feed": feed, "folder": feed, "metrics": BinaryMetrics}
        trainer, embedding = clicks(mesh, sharding="rows", **options)
        trainer.train(data, epochs=2)
        results[feed] = contents(trainer, embedding), trainer.evaluate(data)
    results["12 and 0"] = trainer.evaluate([] if rank else shares)
    centered = lambda params, batch: logits(params, batch) - logits(params, batch).mean()
    uneven = [take(shares[0], np.arange(1 + 2 * rank))]
    results["centered"] = list(trainer.predict(centered, uneven))
    results["own"] = list(trainer.predict(logits, shares))
    results["restored"] = contents(*clicks(mesh, sharding="columns", folder="alone"))
    trainer.export(logits, batches[0], "export")
    with pytest.raises(ValueError, match='feed="per_process"'):
        clicks(mesh)[0].evaluate(click_batches([2 + rank]))
    # One round of messages serves many batches, and a fault still comes after those before it.
    def refilled():
        batch = take(shares[0], np.arange(4))
        for number in range(40):
            batch["ids"]["item"][:] = number % 3
            yield batch
        yield take(batch, np.arange(2 + rank))

    results["refilled"], trainer = [], clicks(mesh)[0]
    with pytest.raises(ValueError, match="have .2, 3. rows"):
        for values in trainer.predict(logits, refilled()):
            results["refilled"].append(values)
    results["files"] = dividing.outcomes(pathlib.Path("files"))
    pickle.dump(results, open(f"{rank}.pickle", "wb"))
    """
    batches = click_batches([8, 4, 4])
    alone, embedding = clicks(folder=tmp_path / "alone", metrics=BinaryMetrics)
    alone.train(batches, epochs=2)
    dividing.write_files(tmp_path / "files")
    assert launch(code, cwd=tmp_path) == ("", "")

    monkeypatch.chdir(tmp_path)
    read_alone, _ = dividing.outcomes(Path("files"))
    assert "at line 501: a row must have 4 cells" in read_alone["long-row.csv"]
    assert "missing, first in data row 450" in read_alone["no-label.csv"]
    assert sum(isinstance(outcome, str) for outcome in read_alone.values()) == 2

    predictions = [ol.serving.load(tmp_path / "export").predict(batch) for batch in batches]
    own = [[predictions[0][:4], *predictions[1:]], [predictions[0][4:]]]
    for rank in range(2):
        results = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        for feed in ("global", "broadcast", "per_process"):
            assert_close(results[feed][0], contents(alone, embedding))
            assert results[feed][1] == pytest.approx(alone.evaluate(batches), 1e-5)
        assert (results[feed][1]["rows"], results["12 and 0"]["rows"]) == (16, 12)
        first_rows = take(checked(batches[0])[0], np.arange(4))
        assert results["12 and 0"] == pytest.approx(
            alone.evaluate([first_rows, *batches[1:]]), 1e-5
        )
        read, parsed = results["files"]
        assert read == read_alone
        for name in "plain.csv", "notes.csv", "shards":
            assert 0.45 < parsed[name] / dividing.ROWS < 0.55
        assert len(np.unique(results["refilled"][:3], axis=0)) == 3
        assert_close(results["refilled"], (results["refilled"][:3] * 14)[:40])
        assert_close(results["own"], own[rank])
        # The processes have 1 row and 3, so there is padding between the real rows.
        real = predictions[0][[0, 4, 5, 6]]
        assert_close(results["centered"], [np.split(real - real.mean(), [1])[rank]])
        assert_equal(results["restored"], contents(alone, embedding))
    assert_equal(contents(*clicks(folder=tmp_path / feed)), results[feed][0])
