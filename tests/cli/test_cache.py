import os
import re
import time

from oarlock._base import cache
from tests.processes import run


def test_a_second_run_compiles_nothing_and_gives_the_same_model(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    stale = cache.folder() / "programs/another-host/jit_f-0-cache"
    stale.parent.mkdir()
    stale.touch()
    os.utime(stale, (0, time.time() - 15 * 24 * 3600))
    _, log = run("train", folder / "train.csv", "--label=clicked", "--out=run", cwd=tmp_path)
    first, second = ((x / "run/outcome.json").read_text() for x in (folder, tmp_path))
    assert second == first
    reused = re.findall(r"compilation cache hit for '(\w+)'", log)
    assert "jit__train" in reused
    assert len(reused) == log.count("Finished XLA compilation")
    assert not stale.exists()


def test_a_cache_that_cannot_be_written_is_no_error(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    out, err = run("evaluate", folder / "run", folder / "train.csv", cwd=tmp_path)
    assert "3,001 rows" in out
    assert not err
