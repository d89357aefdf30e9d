"""A Trainer's exports, and a model of several classes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tritonclient.http as triton

import oarlock as ol
from oarlock.serving.http._batcher import _predict
from oarlock.serving.http._custom_model import ServedCustomModel
from oarlock.serving.http._limits import Limits
from tests.serving.http.servers import serving
from tests.serving.test_custom import FIXTURE, batch_of
from tests.training.models import ADAM, assert_close, line

PREDICT = "/v1/models/own:predict"
LIMITS = Limits(max_body_bytes=1, max_rows=100, max_queued_rows=1, read_timeout_s=1)


@pytest.fixture(scope="module")
def server():
    with serving(FIXTURE, "--name=own") as server:
        yield server


def split(bags, values):
    return [part.tolist() for part in np.split(values, np.cumsum(bags.lengths)[:-1])]


def columns_of(batch):
    ids = batch["ids"]
    columns = {
        "ids/pair": ids["pair"].tolist(),
        "numbers/price": batch["numbers"]["price"].tolist(),
    }
    named = {f"ids/bags/{n}": bags for n, bags in enumerate(ids["bags"])}
    for name, bags in (named | {"ids/recent": ids["recent"]}).items():
        columns[name] = split(bags, bags.values)
        if bags.weights is not None:
            columns[f"{name}/weights"] = split(bags, bags.weights)
    return columns


def expected_for(batch):
    with jax.default_matmul_precision("highest"):
        return ol.serving.load(FIXTURE).predict(batch)


def test_lists_of_ids_in_rows_and_in_columns(server):
    columns, expected = columns_of(batch_of(5)), expected_for(batch_of(5))
    outputs = server.call(PREDICT, {"inputs": columns}).body["outputs"]
    assert_close({name: np.array(values) for name, values in outputs.items()}, expected)
    rows = [{name: values[n] for name, values in columns.items()} for n in range(5)]
    predictions = server.call(PREDICT, {"instances": rows}).body["predictions"]
    assert_close({name: np.array([x[name] for x in predictions]) for name in expected}, expected)
    one_user = {name: values[:1] for name, values in columns.items()}
    one_user["ids/pair"] *= 3
    scores = server.call(PREDICT, {"inputs": one_user}).body["outputs"]["score"]
    assert_close(np.array(scores), expected["score"][[0, 0, 0]])


def test_tritonclient_sends_padded_lists_with_their_lengths(server):
    arrays = {}
    for name, cells in columns_of(batch_of(5)).items():
        arrays[name] = np.array(list(itertools.zip_longest(*cells, fillvalue=0))).T
        if name.startswith(("ids/bags", "ids/recent")) and not name.endswith("weights"):
            arrays[f"{name}/lengths"] = np.array(list(map(len, cells)))
    inputs = [
        triton.InferInput(
            name, list(x.shape), triton.np_to_triton_dtype(x.dtype)
        ).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result, metadata = client.infer("own", inputs), client.get_model_metadata("own")
    expected = expected_for(batch_of(5))
    assert_close({name: result.as_numpy(name) for name in expected}, expected)
    assert {"name": "ids/pair", "datatype": "INT64", "shape": [-1, 2]} in metadata["inputs"]
    assert {"name": "lengths", "datatype": "INT32", "shape": [-1]} in metadata["outputs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids/pair": [[0, 30]]}, "'pair': id 30"),
        ({"ids/pair": [[0]]}, "'ids/pair' must have shape (2,)"),
        ({"ids/pair": [[0, 0.5]]}, "'ids/pair' must be integers"),
        ({"ids/recent": [[[1]]]}, "'ids/recent' must be integers"),
        ({"ids/recent/lengths": [9]}, "'ids/recent/lengths' must have an integer"),
        ({"ids/bags/0/weights": [[1] * 9]}, "a weight for each id"),
        ({"numbers/price": [1]}, "'numbers/price' must have shape (1,)"),
        ({"numbers/price": [["1"]]}, "'numbers/price' must hold numbers"),
    ],
)
def test_a_wrong_input_is_named(server, change, message):
    reply = server.call(PREDICT, {"inputs": columns_of(batch_of(1)) | change})
    assert reply.status == 400 and message in reply.body["error"]


def test_a_request_that_the_model_refuses_spoils_no_other_in_its_batch():
    model = ServedCustomModel(ol.serving.load(FIXTURE))
    batches = [batch_of(2, seed) for seed in range(4)]
    requests = list(map(columns_of, batches))
    requests[1]["ids/pair"][1][0] = 30
    # The others have weights for this feature.
    del requests[3]["ids/bags/0/weights"]
    first, *others = batches[3]["ids"]["bags"]
    batches[3]["ids"]["bags"] = ol.Bags(first.values, first.lengths), *others
    results = _predict(model, [model.read(columns, LIMITS) for columns in requests])
    assert results[1].status == 400
    for number in 0, 2, 3:
        assert_close(results[number], expected_for(batches[number]))


@pytest.mark.parametrize(
    ("keys", "stranger", "dtype"),
    [([2**63 + 5, 7], "7", np.uint64), pytest.param(["é", "7"], 7, str, marks=pytest.mark.wide)],
)
def test_keys_keep_all_their_bits_beside_a_request_of_another_kind(tmp_path, keys, stranger, dtype):
    table = ol.Table("t", 256, 1, ol.optim.SGD(1.0), keys=ol.Keys(min_count=1))
    batch = {"ids": {"x": np.array(keys, dtype)}, "y": np.float32([1, -1])}

    def score(params, batch):
        return batch["vectors"]["x"][:, 0]

    def loss(params, batch, key):
        return score(params, batch) * batch["y"]

    trainer = ol.Trainer(loss, {}, ADAM, embedding=ol.Embedding({"x": ol.Feature(table)}))
    trainer.train([batch], epochs=2)
    trainer.export(score, batch, tmp_path)
    (expected,) = trainer.predict(score, [batch])
    assert expected[0] != expected[1]
    model = ServedCustomModel(ol.serving.load(tmp_path))
    assert model.inputs["ids/x"].dtype == dtype
    queries = [
        model.read(x, LIMITS) for x in ({"ids/x": keys}, {"ids/x": [stranger]}, model._blank_row())
    ]
    served, refused, blank = _predict(model, queries)
    assert_close(served, {"prediction": expected})
    assert refused.status == 400 and blank["prediction"] == [0]


@pytest.mark.wide
def test_plain_arrays_and_rows_that_affect_each_other(tmp_path):
    trainer = line()
    trainer.train([{"x": [[1.0, 2.0]], "y": [1.0]}], epochs=1)
    trainer.export(lambda params, x: x / 2 + 3, np.zeros(1), tmp_path / "1")
    with serving(tmp_path, "--name=own") as server:
        # This is the example in TensorFlow Serving's documentation.
        reply = server.call(PREDICT, {"instances": [1.0, 2.0, 5.0]})
        assert reply.body == {"predictions": [3.5, 4.0, 5.5]}
        trainer.export(lambda params, x: x - jnp.mean(x), np.zeros(1), tmp_path / "2")
        server.wait_for("Serving version 2.")
        assert server.call(PREDICT, {"inputs": [1.0, 2.0, 6.0]}).body == {"outputs": [-2, -1, 3]}
    assert not ServedCustomModel(ol.serving.load(tmp_path / "2")).may_join


@pytest.mark.wide
def test_several_classes(tmp_path):
    rows = {"x": list("abc") * 100, "size": ["small", "médium", "large"] * 100}
    with pytest.warns(UserWarning, match="'x'"):
        model = ol.fit(rows, "size", model="linear")
    model.export(tmp_path / "own")
    probabilities = model.probabilities({"x": ["a", "b"]})
    with serving(tmp_path / "own") as server:
        reply = server.call(PREDICT, {"instances": ["a", "b"]})
        assert reply.body == {"predictions": ["small", "médium"]}
        reply = server.call(PREDICT, {"inputs": ["a", "b"], "signature_name": "probabilities"})
        assert_close(np.array(reply.body["outputs"]), probabilities)
        x = triton.InferInput("x", [2], "BYTES").set_data_from_numpy(np.array(["a", "b"], object))
        with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            result = client.infer("own", [x])
    assert result.as_numpy("prediction").tolist() == [b"small", "médium".encode()]
    assert_close(result.as_numpy("probabilities"), probabilities)


@pytest.mark.wide
def test_several_labels_and_a_side_table(tmp_path):
    rng = np.random.default_rng(0)
    item = rng.integers(0, 50, 2000)
    clicked = rng.random(2000) < np.where(item % 2, 0.7, 0.3)
    rows = {"user": rng.choice(["a", "b"], 2000), "item": item, "clicked": clicked}
    rows["spent"] = item % 2 + rng.normal(size=2000)
    items = {"item": np.arange(50), "color": ["red", "blue"] * 25}
    model = ol.fit(rows, ["clicked", "spent"], join=items, model="linear")
    model.export(tmp_path / "own")
    request = {"user": "a", "item": [1, 2, 99]}
    with serving(tmp_path / "own") as server:
        outputs = server.call(PREDICT, {"inputs": request}).body["outputs"]
        metrics = server.metrics()
    assert_close({name: np.array(x) for name, x in outputs.items()}, model.predict(request))
    assert metrics["oarlock_missing_values_total", "color"] == 1
