"""How the trainer uses the tracer to explain a step that is not finite."""

import json
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock.training._diagnosis_batch import load_batch, save_batch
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
    weights[list(set(batch["ids"]["item"]) - set(loaded.values))] = np.nan
    tables = embedding.init(jax.random.key(0), weights={"t": weights})
    trainer._state = trainer._state._replace(tables=tables)
    with pytest.raises(FloatingPointError, match="features that read such a row: item\n"):
        trainer.train([batch], epochs=1)


def test_parameters_that_the_optimizer_has_spoiled():
    batch = {"x": np.float32([[1, 0]]), "y": np.float32([1])}
    with pytest.raises(
        FloatingPointError, match=r"(?s)params\['w'\] at index \[1\].*optimizer made"
    ):
        models.line(optax.adam(0.1, eps=0)).train([batch], epochs=2)


class Pair(NamedTuple):
    left: np.ndarray
    right: None


def test_the_saved_batch_keeps_its_types_and_has_a_version(tmp_path):
    path, half = tmp_path / "batch.npz", np.ones(2, jnp.bfloat16)
    save_batch(path, {3: (half, [half > 0]), "pair": Pair(half, None)})
    loaded = load_batch(path)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True),
        [loaded[3], loaded["pair"]],
        [(half, [half > 0]), {"left": half, "right": None}],
    )
    np.savez(path, header=json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        load_batch(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a batch that a trainer has saved"):
        load_batch(path)
