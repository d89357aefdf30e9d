"""Profiling this process: a block of code, and some steps of a trainer."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.training import ProfileServer, Profiling


def test_a_block_that_fails_is_kept_and_no_capture_is_overwritten(tmp_path):
    with pytest.raises(ZeroDivisionError), ol.profiler.record(tmp_path, session="a") as path:
        with pytest.raises(RuntimeError, match="cannot start"), ol.profiler.record(tmp_path):
            pass
        jax.jit(lambda x: x * 3 + 1)(np.ones(7)).block_until_ready()
        raise ZeroDivisionError
    assert ol.profiler.read(path).breakdown.compilation_us > 0
    for session, message in {"a": "holds a capture", "../b": "name must have"}.items():
        with (
            pytest.raises(ValueError, match=message),
            ol.profiler.record(tmp_path, session=session),
        ):
            pass


class TestHooks:
    @pytest.fixture(scope="class")
    @staticmethod
    def trainer():
        mesh = jax.sharding.Mesh(jax.devices()[:2], "devices")
        return ol.Trainer(
            lambda w, x, key: jnp.tanh(x @ w), np.ones(4, np.float32), ol.optim.SGD(0.1), mesh=mesh
        )

    @staticmethod
    def batches(epoch, pause_s=0):
        for _ in range(1000):
            time.sleep(pause_s)
            yield np.ones((8, 4), np.float32)

    def test_exactly_the_chosen_steps_are_profiled(self, trainer, tmp_path):
        hook, first = Profiling(tmp_path, start=3, steps=5), trainer.step + 4
        trainer.train(self.batches, steps=12, hooks=[hook])
        profile = ol.profiler.read(tmp_path)
        assert profile.path == str(tmp_path) and ol.profiler.read(hook.path).ops == profile.ops
        assert (profile.steps[0].number, sum(s.count for s in profile.steps)) == (first, 5)
        assert len(profile.devices) == 2 and profile.breakdown.collectives_us > 0
        assert {op.occurrences for op in profile.ops if op.part == "collectives"} == {2 * 5}

    def test_a_capture_within_one_device_loop_finds_its_steps(self, trainer, tmp_path, monkeypatch):
        trainer.train(self.batches, steps=6, hooks=[Profiling(tmp_path, start=1, steps=5)])
        # A mark that began before a capture, or ended after it, is not in it.
        monkeypatch.setattr(
            "oarlock.profiler.analysis._steps._marked_steps", lambda operations: None
        )
        assert len(ol.profiler.read(tmp_path).steps) == 4

    def test_slow_input_is_the_largest_cost(self, trainer, tmp_path):
        trainer.train(self.batches, steps=1)
        hook = Profiling(tmp_path, start=0, steps=100)
        trainer.train(lambda epoch: self.batches(epoch, 0.02), steps=4, hooks=[hook])
        assert "wait for input" in ol.profiler.read(hook.path).findings[0]

    def test_a_run_that_ends_first_leaves_no_capture(self, trainer, tmp_path):
        hook = Profiling(tmp_path, start=2)
        trainer.train(self.batches, steps=2, hooks=[hook])
        assert hook.path is None and not list(tmp_path.rglob("*.pb"))

    def test_a_busy_profiler_does_not_stop_training(self, trainer, tmp_path):
        goal = trainer.step + 4
        with ol.profiler.record(tmp_path), pytest.warns(UserWarning, match="No profile is taken"):
            trainer.train(self.batches, steps=4, hooks=[Profiling(tmp_path, start=1, steps=1)])
        assert trainer.step == goal

    def test_an_error_keeps_the_profile_and_closes_the_server(self, trainer, tmp_path):
        class Failing(ol.training.Hook):
            def after_loop(self, trainer, record):
                raise ZeroDivisionError

        profiling, server = Profiling(tmp_path, start=0), ProfileServer(0)
        with pytest.raises(ZeroDivisionError):
            trainer.train(self.batches, steps=2, hooks=[profiling, server, Failing()])
        assert ol.profiler.read(profiling.path).ops
        assert server.address.startswith("127.0.0.1:")
        ol.profiler.start_server(server.address).close()
