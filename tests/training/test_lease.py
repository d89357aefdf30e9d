"""A folder on a file system without locks. tests/stores has the same for an object store."""

import errno

import pytest

from oarlock.training import _lease
from tests.training.models import hook, line, line_batches, saved

BATCHES = line_batches([4] * 5)


@pytest.fixture(autouse=True)
def without_locks(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(_lease, "_POLL_S", 0.02)


def leases(folder):
    return sorted(path.name for path in folder.glob("*lease*"))


def test_a_second_run_is_refused_while_the_first_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(_lease, "_RENEW_EVERY_S", 0.05)

    def intrude(trainer):
        with pytest.raises(ValueError, match="Another run is using"):
            line(folder=tmp_path).train(BATCHES, steps=1)

    line(folder=tmp_path).train(BATCHES, steps=3, hooks=[hook(begin=intrude)])
    assert (saved(tmp_path), leases(tmp_path)) == (["3"], [])


def test_a_killed_runs_lease_expires_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_lease, "_EXPIRY_S", 0.1)
    for name in ".oarlock.lease-3", ".4711..oarlock.lease-3":
        (tmp_path / name).write_text("a dead run's")
    held = []
    watch = hook(begin=lambda trainer: held.extend(leases(tmp_path)))
    line(folder=tmp_path).train(BATCHES, steps=1, hooks=[watch])
    assert (held, leases(tmp_path)) == ([".oarlock.lease-4"], [])
    assert "whether another run still uses" in capsys.readouterr().err


def test_a_run_that_was_frozen_while_another_took_over_saves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(_lease, "_EXPIRY_S", 0.1)
    monkeypatch.setattr(_lease, "_RENEW_EVERY_S", 3600)
    other = hook(begin=lambda trainer: line(folder=tmp_path).train(BATCHES, steps=1))
    with pytest.raises(OSError, match="Another run has taken over"):
        line(folder=tmp_path).train(BATCHES, steps=3, hooks=[other])
    assert saved(tmp_path) == ["1"]
