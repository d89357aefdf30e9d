"""How the trainer uses the tracer to explain a step that is not finite."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock.training import load_batch
from tests.training import models


def rooted(params, batch, key):
    noise = jax.random.uniform(key, batch["y"].shape)
    return (batch["x"] @ params["w"] - jnp.sqrt(batch["y"] + noise)) ** 2


def positive_batches(count):
    return [batch | {"y": abs(batch["y"])} for batch in models.line_batches([8] * count)]


def saved_batch(error):
    return load_batch(re.search(r"saved in (\S+),", str(error.value))[1])


def test_a_failed_step_names_its_line_and_saves_a_batch_that_repeats_it(tmp_path):
    batches, line = positive_batches(4), rooted.__code__.co_firstlineno + 2
    batches[2]["y"][5] = -7
    trainer = models.line(loss=rooted, mesh=models.mesh_of(4), folder=tmp_path)
    with pytest.raises(FloatingPointError, match=f"sqrt at {__file__}:{line}\n") as error:
        trainer.train(batches, epochs=1)
    models.assert_equal(batch := saved_batch(error), batches[2])
    trainer.restore()
    bad = trainer.diagnose(batch)
    assert (trainer.step, bad.shard, bad.index) == (2, 2, (5,))
    # With the same random numbers, too.
    assert str(bad) in str(error.value)
    assert trainer.diagnose(batches[0]) is None
    batch["y"][5] = np.nan
    assert "A NaN came in with batch['y'] at index [5]" in str(trainer.diagnose(batch))


def test_a_gradient_whose_square_overflows_and_a_bad_row_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    trainer, embedding = models.clicks()
    (batch,) = models.click_batches([4])
    huge = batch | {"clicked": np.full(4, 1e25, np.float32)}
    with pytest.raises(FloatingPointError, match=r"largest gradient, .*, reaches .*e\+2") as error:
        trainer.train([huge], epochs=1)
    loaded = saved_batch(error)["ids"]["history"]
    np.testing.assert_array_equal(loaded.lengths, batch["ids"]["history"].lengths)

    weights = np.ones((11, 5), np.float32)
    bad_id = batch["ids"]["item"][2]
    weights[bad_id, 3] = np.nan
    tables = embedding.init(jax.random.key(0), weights={"t": weights})
    trainer._run.state = trainer._run.state._replace(tables=tables)
    with pytest.raises(
        FloatingPointError, match=f"not finite, in id {bad_id} of the table 't'\\. "
    ):
        trainer.train([batch], epochs=1)


def test_parameters_that_the_optimizer_has_spoiled():
    batch = {"x": np.float32([[1, 0]]), "y": np.float32([1])}
    with pytest.raises(
        FloatingPointError, match=r"(?s)params\['w'\] at index \[1\].*optimizer made"
    ):
        models.line(optax.adam(0.1, eps=0)).train([batch], epochs=2)
