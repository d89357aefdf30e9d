"""What a call of `train` does with its data, its limits and a folder that has a run already."""

import errno
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import oarlock as ol
from oarlock._base import remote
from oarlock.training import EarlyStopping
from tests.training.models import (
    SGD,
    assert_close,
    click_batches,
    clicks,
    descend,
    hook,
    line,
    line_batches,
    mesh_of,
    saved,
)

A, B = line_batches([4] * 5, seed=1), line_batches([4] * 3, seed=2)


class CrashError(Exception):
    pass


def crash_at(step):
    def after_loop(trainer, record):
        if trainer.step >= step:
            raise CrashError

    return hook(after_loop=after_loop)


def predictions(params, batch):
    return batch["x"] @ params["w"]


def exported_weights(trainer, folder):
    trainer.export(predictions, A[0], folder)
    return ol.serving.load(folder).predict({"x": np.eye(2)})


@pytest.mark.parametrize("form", [list, lambda own: lambda epoch: iter(own), iter])
def test_new_data_is_trained_from_its_start(form, capsys):
    trainer = line()
    trainer.train(form(A), steps=3)
    trainer.train(form(B), epochs=1)
    trainer.train(form(A), epochs=1)
    assert_close(trainer.params["w"], descend(A[:3] + B + A[3:])[0])
    assert capsys.readouterr().err == ""
    trainer.train(form(B), epochs=1)
    assert trainer.step == 8 and "has finished epoch 1 of this data" in capsys.readouterr().err


def test_a_script_of_several_calls_resumes_within_its_second(tmp_path):
    def script(*hooks):
        trainer = line(folder=tmp_path, save_every=1)
        trainer.train(A, epochs=1, hooks=hooks)
        trainer.train(B, epochs=2, hooks=hooks)
        return trainer

    with pytest.raises(CrashError):
        script(crash_at(8))
    assert_close(script().params["w"], descend(A + B + B)[0])


def test_a_run_that_was_cut_off_refuses_other_data_unless_that_is_named(tmp_path):
    with pytest.raises(CrashError):
        line(folder=tmp_path, save_every=1).train(A, epochs=1, hooks=[crash_at(3)])
    trainer = line(folder=tmp_path)
    with pytest.raises(ValueError, match=r"stopped at step 2 within other data.*name="):
        trainer.train(A[::-1], epochs=1)
    trainer.train(A[::-1], name="a", epochs=1)
    assert_close(trainer.params["w"], descend(A[:2] + A[::-1][2:])[0])


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_iterator_loses_no_batch_between_calls(is_wrapped):
    batches, trainer = line_batches([4] * 100), line()
    stream = iter(batches)
    for _ in range(3):
        trainer.train((lambda epoch: stream) if is_wrapped else stream, steps=4)
    assert_close(trainer.params["w"], descend(batches[:12])[0])


class WithState:
    """Endless, with the methods of Grain's iterators, whose states are dicts or bytes."""

    def __init__(self, as_bytes):
        self.position, self.read, self._as_bytes = 0, [], as_bytes

    def __iter__(self):
        return self

    def __next__(self):
        self.read.append(self.position)
        self.position += 1
        return line_batches([4], seed=self.position)[0]

    def get_state(self):
        state = {"next_index": self.position}
        return json.dumps(state).encode() if self._as_bytes else state

    def set_state(self, state):
        self.position = (json.loads(state) if self._as_bytes else state)["next_index"]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_iterator_with_a_state_resumes_without_reading_what_is_used(tmp_path, as_bytes):
    line(folder=tmp_path).train(WithState(as_bytes), max_steps=5)
    trainer, iterator = line(folder=tmp_path), WithState(as_bytes)
    trainer.train(iterator, max_steps=8)
    assert iterator.read[:3] == [0, 5, 6]
    assert_close(trainer.params["w"], descend(itertools.islice(WithState(as_bytes), 8))[0])


@pytest.mark.parametrize(
    "make",
    [
        optax.sgd,
        optax.adam,
        optax.inject_hyperparams(optax.sgd),
        lambda rate: optax.sgd(optax.linear_schedule(rate, 0, 100)),
        ol.optim.Adagrad,
    ],
)
def test_another_learning_rate_in_the_same_folder_is_refused(tmp_path, make):
    line(make(0.25), folder=tmp_path).train(A, steps=1)
    line(make(0.25), folder=tmp_path, mesh=mesh_of(2)).train(A, steps=0)
    other = line(make(0.02), folder=tmp_path)
    with pytest.raises(ValueError, match=r"had 0.25 where this one's have 0.02\. .*WarmStart"):
        other.train(A, steps=1)
    assert other.evaluate(A)["rows"] == 20


def test_another_table_optimizer_in_the_same_folder_is_refused(tmp_path):
    clicks(rule=ol.optim.Adagrad(0.3), folder=tmp_path)[0].train(click_batches([4]), epochs=1)
    with pytest.raises(ValueError, match=r"t.learning_rate = '0.3', not '0.1'"):
        clicks(rule=ol.optim.Adagrad(0.1), folder=tmp_path)[0].train(click_batches([4]), epochs=1)


@pytest.mark.parametrize("has_folder", [False, True])
def test_an_export_has_the_best_weights_and_leaves_the_run_as_it_is(tmp_path, has_folder):
    # The weights pass through this data's own on their way.
    held = [{"x": batch["x"], "y": batch["y"] * 0.55} for batch in A]
    trainer = line(folder=tmp_path / "run" if has_folder else None)
    trainer.train(A, validation=held, validate_every=2, early_stopping=EarlyStopping(patience=3))
    best, last = trainer.best["step"], trainer.step
    assert best < last
    assert_close(exported_weights(trainer, tmp_path / "best"), descend((A * 9)[:best])[0])
    trainer.train(B, steps=1)
    assert_close(exported_weights(trainer, tmp_path / "last"), descend((A * 9)[:last] + B[:1])[0])


def test_the_best_is_forgotten_with_other_validation_rows_but_not_with_their_order(tmp_path):
    easy = [{"x": batch["x"] / 100, "y": batch["y"] / 100} for batch in A]
    trainer = line(folder=tmp_path / "run")
    trainer.train(A, epochs=1, validation=easy)
    # Training towards other weights makes the loss on these rows worse.
    other = [{"x": batch["x"], "y": -batch["y"]} for batch in B]
    trainer.train(other, epochs=1, validation=easy[::-1])
    assert trainer.best["step"] == 5
    trainer.train(other, epochs=2, validation=other)
    assert trainer.best["step"] == 11
    assert_close(exported_weights(trainer, tmp_path / "model"), descend(A + other * 2)[0])


def test_a_large_models_best_weights_come_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("oarlock.training._best._SMALL_BYTES", 0)
    trainer = line(folder=tmp_path)
    trainer.train(A, epochs=1, validation=[B[0] | {"y": B[0]["y"] * 0}], validate_every=1)
    with trainer.best_weights():
        assert trainer.step == 1
        assert_close(trainer.params["w"], descend(A[:1])[0])
    assert trainer.step == 5
    assert_close(trainer.params["w"], descend(A)[0])


def test_skipping_steps_does_not_hide_ruined_weights(tmp_path):
    trainer = line(optax.sgd(lambda step: 0.1 / jnp.sqrt(step)), skip_non_finite=True)
    with pytest.raises(FloatingPointError, match=r"'params/w' is not finite.*learning rate"):
        trainer.train(A, epochs=1)
    with pytest.raises(FloatingPointError, match="'params/w' is not finite"):
        exported_weights(trainer, tmp_path / "export")


def test_a_validation_label_that_is_not_finite_is_named(tmp_path):
    held = [{"x": A[0]["x"], "y": np.float32([1, 2, np.nan, 3])}]
    with pytest.raises(FloatingPointError, match=r"validation loss at step 5 .* validation data"):
        line(folder=tmp_path).train(A, validation=held, early_stopping=EarlyStopping())
    assert saved(tmp_path) == ["5"]


def test_an_nnx_module_keeps_what_it_changes_in_place_or_is_refused():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs, masks = nnx.Rngs(0), []
    model = nnx.Sequential(nnx.BatchNorm(1, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def loss(model, x, key):
        outputs = model(x)[:, 0]
        return outputs**2, outputs != 0

    batches = [np.arange(1, 17, dtype=np.float32)[:, None]] * 10
    trainer = ol.Trainer(loss, model, optax.sgd(1e-3), untrained="/(mean|var)/", mesh=mesh_of(1))
    record = hook(after_step=lambda step, mask: masks.append(tuple(mask)))
    trainer.train(batches, epochs=1, hooks=[record])
    assert len(set(masks)) == 10
    assert trainer.params.layers[0].mean[...] == pytest.approx(8.5 * (1 - 0.5**10))
    with pytest.raises(ValueError, match=r"changes 'params/.*mean.*untrained="):
        ol.Trainer(loss, model, SGD, mesh=mesh_of(1)).train(batches, epochs=1)


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize("name", ["2/manifest.json", "2/process-0/0-"])
def test_a_read_that_fails_for_a_moment_condemns_no_checkpoint(
    tmp_path, monkeypatch, name, failures
):
    line(folder=tmp_path, save_every=1).train(A, steps=2)
    read, calls = remote.read, itertools.count()

    def flaky(file):
        if name in str(file) and next(calls) < failures:
            raise OSError(errno.EIO, "Input/output error")
        return read(file)

    monkeypatch.setattr(remote, "read", flaky)
    if failures > 1:
        with pytest.raises(OSError, match=f"Input/output error.*{name}"):
            line(folder=tmp_path)
    trainer = line(folder=tmp_path)
    trainer.train(A, steps=1)
    assert saved(tmp_path) == ["1", "2", "3"]


def test_a_table_row_that_is_not_finite_is_named_when_it_would_be_saved(tmp_path):
    rule = ol.optim.SGD(lambda step: jnp.where(step >= 0, jnp.inf, 0.1))
    batch = {"ids": {"item": [7], "history": [9]}, "clicked": np.float32([1])}
    with pytest.raises(FloatingPointError, match="id 7 of 'table/t/weights' is not finite"):
        clicks(rule=rule, folder=tmp_path)[0].train([batch], epochs=1)


class Calls(RuleBasedStateMachine):
    """Drives a trainer beside a plain loop that keeps a list of the batches that it has taken."""

    DATA = {"a": A, "b": B}  # noqa: RUF012
    #: Compiling takes far longer than all the rest, so every trainer shares these programs.
    steps = None

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.taken, self.counts, self.exports = [], dict.fromkeys(self.DATA, 0), 0
        self.restart()

    def teardown(self):
        shutil.rmtree(self.folder)

    def take(self, name, steps):
        for _ in range(steps):
            self.taken.append(self.DATA[name][self.counts[name] % len(self.DATA[name])])
            self.counts[name] += 1

    def check(self):
        assert self.trainer.step == len(self.taken)
        assert_close(self.trainer.params["w"], descend(self.taken, rate=0.01)[0])

    @rule()
    def restart(self):
        self.trainer = line(SLOW, folder=self.folder / "run", save_every=2, steps_per_loop=1)
        self.trainer._run.steps = Calls.steps = Calls.steps or self.trainer._run.steps
        self.check()

    @rule(
        name=st.sampled_from("ab"),
        limit=st.sampled_from(["steps", "epochs", "max_steps"]),
        count=st.integers(0, 4),
        as_function=st.booleans(),
        stop_after=st.one_of(st.none(), st.integers(1, 3)),
    )
    def train(self, name, limit, count, as_function, stop_after):
        data, start = self.DATA[name], len(self.taken)
        count += start - 1 if limit == "max_steps" and start else 0
        left = {
            "steps": count,
            "epochs": count * len(data) - self.counts[name],
            "max_steps": count - start,
        }[limit]

        def after_loop(trainer, record):
            if trainer.step - start == stop_after:
                trainer.stop()

        given = (lambda epoch: data) if as_function else data
        self.trainer.train(given, **{limit: count}, hooks=[hook(after_loop=after_loop)])
        self.take(name, min(left, stop_after or left))
        self.check()

    @precondition(lambda self: all(self.counts.values()))
    @rule(name=st.sampled_from("ab"), after=st.integers(1, 4))
    def crash(self, name, after):
        start = len(self.taken)
        with pytest.raises(CrashError):
            self.trainer.train(self.DATA[name], steps=9, hooks=[crash_at(start + after)])
        # The last save is at the last even step before the crash.
        self.take(name, (start + after - 1) // 2 * 2 - start)
        self.restart()

    @rule()
    def evaluate(self):
        errors = B[0]["x"] @ descend(self.taken, rate=0.01)[0] - B[0]["y"]
        assert self.trainer.evaluate(B[:1])["loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)

    @precondition(lambda self: self.taken and not self.exports)
    @rule()
    def export(self):
        self.exports += 1
        weights = exported_weights(self.trainer, self.folder / "export")
        assert_close(weights, descend(self.taken, rate=0.01)[0])


SLOW = optax.sgd(0.01)
TestCalls = Calls.TestCase
TestCalls.settings = settings(max_examples=12, stateful_step_count=15)
