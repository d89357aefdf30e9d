import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock._base import batches
from tests.training.models import ADAM, assert_close, line, mesh_of

FIXTURE = Path(__file__).parent / "export-v1"


def score(params, batch):
    vectors, lengths = batch["vectors"], batch["sequence_lengths"]["recent"]
    recent = vectors["recent"].sum(1) / (1 + lengths[:, None])
    joined = [*vectors["bags"], vectors["pair"][:, 1], recent, batch["numbers"]["price"]]
    return {"score": jnp.concatenate(joined, 1) @ params["w"], "lengths": lengths}


def batch_of(size, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 5, size)
    values, weights = rng.integers(-1, 31, lengths.sum()), rng.uniform(-1, 2, lengths.sum())
    ids = {
        "bags": tuple(ol.Bags(values, lengths, w) for w in (weights, None, weights)),
        "pair": rng.integers(0, 30, (size, 2)),
        "recent": ol.Bags(values % 30, lengths),
    }
    return {"ids": ids, "numbers": {"price": rng.random((size, 1))}, "label": rng.random(size)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    plain = ol.Table("plain", 30, 4, ol.optim.Adagrad(0.1, l2=0.1), sharding="rows")
    levels = ol.Quantization(9, -1, 1)
    coarse = ol.Table("coarse", 30, 2, ol.optim.SGD(0.1), dtype="bfloat16", quantization=levels)
    features = {
        "bags": tuple(ol.Feature(plain, c, on_invalid="zero") for c in ("sum", "mean", "sqrtn")),
        "pair": ol.Feature(coarse),
        "recent": ol.Feature(plain, max_sequence_length=3),
    }
    trainer = ol.Trainer(
        lambda params, batch, key: (score(params, batch)["score"] - batch["label"]) ** 2,
        {"w": np.linspace(-1, 1, 19), "unused": jax.random.key(0)},
        ADAM,
        embedding=ol.Embedding(features, mesh_of(2)),
    )
    trainer.train([batch_of(8)], epochs=2)
    folder = tmp_path_factory.mktemp("exports")
    trainer.export(score, batch_of(3), folder / "float")
    trainer.export(score, batch_of(3), folder / "int8", int8=True)
    return trainer, folder


def test_an_export_predicts_as_its_trainer_does_for_any_batch_size(exported):
    trainer, folder = exported
    model, batch = ol.serving.load(folder / "float"), batch_of(4100, seed=1)
    (expected,) = trainer.predict(score, [batch])
    del batch["label"]
    with jax.default_matmul_precision("highest"):
        for size in (0, 1, 5, 4100):
            actual = model.predict(batches.take(batch, np.arange(size)))
            assert_close(actual, {name: values[:size] for name, values in expected.items()})
    assert not isinstance(model._tables["plain"].values, np.ndarray)
    program = jax.export.deserialize(bytearray((folder / "float/dense.stablehlo").read_bytes()))
    assert {"cpu", "cuda", "tpu"} <= set(program.platforms)
    assert b".py" not in program.mlir_module_serialized


def test_int8_rows_are_within_half_a_level(exported):
    exact, small = (
        ol.serving.load(exported[1] / kind)._tables["plain"] for kind in ("float", "int8")
    )
    assert small.values.dtype == np.int8
    errors = np.abs(small.take(np.arange(30)) - exact.values).max(1)
    assert (errors <= np.abs(exact.values).max(1) / 253).all()


def test_a_model_without_tables_takes_plain_arrays(tmp_path):
    trainer = line()
    trainer.train([{"x": [[1.0, 2.0]], "y": [1.0]}], epochs=1)
    trainer.export(lambda params, x: x @ params["w"], np.zeros((1, 2)), tmp_path)
    assert_close(ol.serving.load(tmp_path).predict([[1, 0], [0, 1]]), np.array([0.2, 0.4]))
    with pytest.raises(ValueError, match="not an empty folder"):
        trainer.export(lambda params, x: x @ params["w"], np.zeros((1, 2)), tmp_path)


def test_bad_rows_are_named(exported):
    model, batch = ol.serving.load(exported[1] / "float"), batch_of(2)
    with pytest.raises(ValueError, match=r"no 'numbers/price'\. Did you mean 'numbers/prize'"):
        model.predict(batch | {"numbers": {"prize": np.ones((2, 1))}})
    with pytest.raises(ValueError, match=r"'numbers/price' must have shape \(1,\), got \(\)"):
        model.predict(batch | {"numbers": {"price": np.ones(2)}})
    with pytest.raises(ValueError, match="'pair': id 30 at position 1"):
        model.predict(batch | {"ids": batch["ids"] | {"pair": [[0, 30], [0, 0]]}})


@pytest.mark.parametrize("name", ["export.json", "weights.safetensors", "dense.stablehlo"])
def test_a_cut_off_file_is_reported(exported, tmp_path, name):
    folder = shutil.copytree(exported[1] / "float", tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(ValueError, match=r"is damaged .* Export it again"):
        ol.serving.load(folder)


def test_a_version_1_export_gives_its_recorded_predictions(tmp_path):
    recorded = json.loads((FIXTURE / "scores.json").read_text())
    with jax.default_matmul_precision("highest"):
        actual = ol.serving.load(FIXTURE).predict(batch_of(5))["score"]
    assert_close(actual, np.array(recorded))
    (tmp_path / "export.json").write_text('{"format_version": 4}')
    with pytest.raises(ValueError, match="Upgrade Oarlock"):
        ol.serving.load(tmp_path)
