import json

import psutil
import pytest

from tests import hosts
from tests.cli.clicks import write_clicks
from tests.processes import finished, launch, run, started, wait_until, working_in


@pytest.fixture
def folder(tmp_path_factory):
    """Holds train.csv."""
    folder = tmp_path_factory.mktemp("clicks")
    write_clicks(folder / "train.csv", 3001, seed=0)
    return folder


def test_two_processes_with_unequal_bags_train_like_one_device(tmp_path):
    code = """
    import jax, numpy as np, psutil, pytest
    import oarlock as ol
    from oarlock.runtime.sharing import gather_large
    from tests.embedding import test_diagnosis
    from tests.embedding.test_sharded import *

    rank, mesh = jax.process_index(), Mesh(jax.devices(), "model")
    assert (jax.process_count(), jax.device_count()) == (2, 4)
    assert {c.laddr.ip.removeprefix("::ffff:") for c in psutil.Process().net_connections()} == {
        "127.0.0.1"
    }

    def share(ids):
        own = slice(rank * BATCH // 2, (rank + 1) * BATCH // 2)
        if not isinstance(ids, ol.Bags):
            return ids[own]
        values = slice(ids.lengths[: own.start].sum(), ids.lengths[: own.stop].sum())
        has_weights = ids.weights is not None and values.stop > values.start
        weights = ids.weights[values] if has_weights else None
        return ol.Bags(ids.values[values], ids.lengths[own], weights)

    features = mixed_features(SHARDINGS, OPTIMIZERS["adagrad-l2"])
    batches = random_batches(features, 3)
    # One process has thousands of weighted ids, and the other none.
    lengths = np.repeat([300, 0], BATCH // 2)
    for batch in batches:
        batch["rows"]["sqrtn"] = ol.Bags(np.arange(3600) % 7, lengths, np.linspace(1, 2, 3600))
    shares = jax.tree.map(share, batches, is_leaf=lambda x: isinstance(x, ol.Bags))
    everywhere = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))
    actual = train(features, shares, mesh=mesh, fetch=everywhere)
    with jax.default_device(jax.local_devices()[0]), pytest.warns(match="has no mesh"):
        assert_same(actual, train(features, batches))
    test_diagnosis.check_processes_find_the_same_rows_and_the_same_norm(mesh)

    embedding = ol.Embedding(ol.Feature(ol.Table("t", 5, 2), on_invalid="zero"), mesh)
    with ol.parallel.Infeed(map(embedding.prepare, [[0, 9 * rank]] * 9), mesh) as infeed:
        assert next(infeed).invalid_counts["t"] == 1
    with pytest.raises(ValueError, match=r"shape \\(4,\\) in process 1, but ids of shape \\(2,\\)"):
        embedding.prepare(np.zeros(2 + 2 * rank, int))
    replicated = ol.parallel.replicate(lambda x: (x, ol.parallel.cross_replica_sum(x)))
    assert replicated([[10 * rank], [1]]) == [(10 * rank, 12), (1, 12)]
    large = [np.random.default_rng(0).bytes(2**21 + 5), b""]
    assert list(map(bytes, gather_large(large[rank]))) == large
    print("done")
    """
    assert launch(code, "--devices=2", cwd=tmp_path) == ("done\ndone\n", "")


def test_the_lines_of_two_processes_are_not_spliced(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    code = """
    import sys
    from oarlock.runtime import messages

    for stream in sys.stdout, sys.stderr:
        print("one", end=" ", file=stream)
        messages.gather(None)
        print("line", file=stream)
    """
    assert launch(code, cwd=tmp_path) == ("one line\n" * 2, "one line\n" * 2)


def test_one_processs_error_surfaces_once_and_is_not_retried(tmp_path):
    code = """
    import jax, oarlock as ol

    def read_my_file():
        yield [0]
        if jax.process_index() == 1:
            raise KeyError("my own")
        yield [0]

    mesh = jax.sharding.Mesh(jax.devices(), "x")
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 5, 2)), mesh)
    list(ol.parallel.Infeed(map(embedding.prepare, read_my_file()), mesh))
    """
    _, err = launch(code, cwd=tmp_path, status=1)
    assert err.startswith("Process 1 failed")
    assert (err.count("Traceback"), err.count("in read_my_file")) == (1, 1)
    assert err.endswith("KeyError: 'my own'\n")


def test_workers_end_with_their_supervisor(tmp_path):
    code = "import os, sys, time; open(f'{os.getpid()}.{sys.argv[1]}', 'w'); time.sleep(600)"
    (tmp_path / "script.py").write_text(code)
    with started("launch", "--processes", 2, "script.py", "--flag", cwd=tmp_path) as supervisor:
        wait_until(lambda: len(list(tmp_path.glob("*.--flag"))) == 2)
        assert len(psutil.Process(supervisor.pid).children()) == 2
        supervisor.kill()
        wait_until(lambda: not working_in(tmp_path), seconds=30)


def test_two_hosts_train_as_one_process_does(oarlock, folder, tmp_path):
    command = "train", folder / "train.csv", "--label=clicked", "--epochs=1", "--json"
    job = "--out=run", "--processes=2", f"--coordinator={hosts.ADDRESSES[0]}:7000"
    with (
        hosts.two_hosts() as (first, second),
        started(*command, *job, "--rank=0", cwd=tmp_path, prefix=first) as leader,
        started(*command, *job, "--rank=1", cwd=tmp_path, prefix=second) as other,
    ):
        (out, err), quiet = finished(leader), finished(other)
    assert ("in 2 processes" in err, quiet) == (True, ("", ""))
    alone = json.loads(oarlock(*command, "--out", tmp_path / "alone").out)
    together = json.loads(out)
    assert together.pop("warnings") == alone.pop("warnings")
    assert together == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--processes=0"], "--processes must be between 1"),
        (["--rank=1"], "all three of the coordinator"),
        (["--processes=2"], "Did you mean 'clicked'?"),
    ],
)
def test_a_mistake_in_a_job_is_one_line(folder, tmp_path, flags, message):
    data = folder / "train.csv"
    _, err = run("train", data, "--label=click", "--out=run", *flags, cwd=tmp_path, status=2)
    assert (message in err, err.count("\n")) == (True, 1)
