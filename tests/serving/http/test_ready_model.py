"""A server of a ranking model, as its clients see it. The tests share one."""

import base64
import gzip
import json
import select
import struct
import time

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import oarlock as ol
from tests.serving.http.servers import post_head, reply_on, serving
from tests.serving.visits import COLUMNS, EXPORT, NAMES, ROWS, SCORES, assert_scores

MODEL = "/v1/models/visits"
PREDICT = f"{MODEL}:predict"
INFER = "/v2/models/visits/infer"
MAX_BODY_BYTES = 200_000


@pytest.fixture(scope="module")
def server():
    limits = f"--max-body-bytes={MAX_BODY_BYTES}", "--max-rows=5000", "--max-queued-rows=10000"
    with serving(
        EXPORT, "--name=visits", "--read-timeout=2", *limits, JAX_LOG_COMPILES=1
    ) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensor(name, values, is_binary=True):
    """A missing value is NaN among numbers, and empty among text."""
    datatype, dtype = {"hour": ("INT32", "i4"), "price": ("FP32", "f4")}.get(name, ("BYTES", "O"))
    array = np.array(values, dtype)
    if datatype == "BYTES":
        array[np.equal(array, None)] = ""
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(
        array, is_binary
    )


def tensors(**changes):
    """The JSON of the rows, with some fields of `hour` changed."""
    types = {"hour": "INT64", "price": "FP64"}
    inputs = [
        {"name": name, "shape": [4], "datatype": types.get(name, "BYTES"), "data": values}
        | (changes if name == "hour" else {})
        for name, values in COLUMNS.items()
    ]
    return {"inputs": inputs}


# TensorFlow Serving's API


def test_rows_and_columns_get_the_recorded_scores(server):
    assert_scores(server.call(PREDICT, {"instances": ROWS}).body["predictions"])
    body = {"signature_name": "serving_default", "inputs": COLUMNS}
    assert_scores(server.call(f"{MODEL}/versions/1:predict", body).body["outputs"])
    assert server.call(PREDICT, {"instances": []}).body == {"predictions": []}


def test_a_value_scores_alike_however_it_is_written(server):
    first, _, third, _ = ROWS
    site = {"b64": base64.b64encode(b"s0").decode()}
    rows = [first | {"site": site, "hour": "3.0", "tags": ["t0", "u1"], "unread": [[{}]]}]
    rows += [third | {"price": float("nan")}, {k: v for k, v in third.items() if v is not None}]
    assert_scores(server.call(PREDICT, {"instances": rows}).body["predictions"], SCORES[[0, 2, 2]])
    shouted = {name.upper(): values for name, values in COLUMNS.items()}
    assert_scores(server.call(PREDICT, {"inputs": shouted}).body["outputs"])


def test_one_user_against_many_candidates(server, client):
    user = {"site": "s0", "day": "2024-01-02", "tags": ["t0", "u1"], "town": "w1", "hour": 3}
    items = {"ad": ["ad0", "ad1", "new"], "price": [0.5, 1.25, None]}
    candidates = [{"ad": ad, "price": price} for ad, price in zip(*items.values(), strict=True)]
    model = ol.load(EXPORT)
    expected = model.predict([user | candidate for candidate in candidates])
    assert_scores(expected[0], SCORES[0])
    assert_scores(model.predict(user | items), expected)
    assert_scores(server.call(PREDICT, {"inputs": user | items}).body["outputs"], expected)
    examples = {"context": user, "examples": candidates}
    assert_scores(server.call(f"{MODEL}:regress", examples).body["results"], expected)
    results = np.array(server.call(f"{MODEL}:classify", examples).body["results"])
    assert results[:, :, 0].tolist() == [["0", "1"]] * 3
    assert_scores(results[:, :, 1].astype(float), np.column_stack([1 - expected, expected]))
    inputs = [tensor(name, [value]) for name, value in user.items()]
    inputs += [tensor(name, values) for name, values in items.items()]
    assert_scores(client.infer("visits", inputs).as_numpy("prediction"), expected)


@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "close, Upgrade"])
def test_an_offer_of_http_2_is_passed_over(server, connection):
    reply = server.call(PREDICT, {"instances": ROWS}, connection=connection, upgrade="h2c")
    assert_scores(reply.body["predictions"])


def test_status_and_metadata(server):
    status = {"error_code": "OK", "error_message": ""}
    expected = {"model_version_status": [{"version": "1", "state": "AVAILABLE", "status": status}]}
    assert server.call(MODEL).body == server.call(f"{MODEL}/versions/1").body == expected
    metadata = server.call(f"{MODEL}/metadata").body
    assert metadata["model_spec"] == {"name": "visits", "signature_name": "", "version": "1"}
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    types = dict.fromkeys(NAMES, "DT_STRING") | {"hour": "DT_DOUBLE", "price": "DT_DOUBLE"}
    assert {name: x["dtype"] for name, x in signature["inputs"].items()} == types
    assert signature["outputs"]["prediction"]["tensor_shape"]["dim"] == [{"size": "-1", "name": ""}]


# The Open Inference Protocol


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_tritonclient_gets_the_recorded_scores(client, is_binary, shape):
    inputs = [
        tensor(name, np.reshape(np.array(values, object), shape), is_binary)
        for name, values in COLUMNS.items()
    ]
    outputs = [triton.InferRequestedOutput("prediction", binary_data=is_binary)]
    result = client.infer("visits", inputs, "1", outputs, request_id="r\n7")
    assert_scores(result.as_numpy("prediction"))
    assert ("data" not in result.get_output("prediction")) == is_binary
    identity = {"model_name": "visits", "model_version": "1", "id": "r\n7"}
    assert result.get_response().items() >= identity.items()


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_tritonclient_may_compress(client, algorithm):
    inputs = [tensor(name, values) for name, values in COLUMNS.items()]
    result = client.infer("visits", inputs, request_compression_algorithm=algorithm)
    assert_scores(result.as_numpy("prediction"))


def test_tritonclient_reads_health_metadata_and_errors(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert server.call("/v2/health/ready").body == {"live": True, "ready": True}
    assert client.is_model_ready("visits", "1")
    assert not client.is_model_ready("visits", "2") and not client.is_model_ready("other")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("visits")
    assert metadata["outputs"] == [{"name": "prediction", "datatype": "FP64", "shape": [-1]}]
    assert {"name": "site", "datatype": "BYTES", "shape": [-1]} in metadata["inputs"]
    with pytest.raises(InferenceServerException, match="no column 'ad'"):
        client.infer("visits", [tensor("site", ["s0"])])


# Bad input


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (PREDICT, b"{", "not JSON"),
        (PREDICT, b'{"instances": ["\\ud800"]}', "not JSON"),
        (PREDICT, b"[]", "must be a JSON object"),
        (PREDICT, {"instances": ROWS, "inputs": COLUMNS}, "either 'instances'"),
        (PREDICT, {"instances": 3}, "must be a list"),
        (PREDICT, {"instances": [ROWS[0], 3]}, "an object with the columns ['ad',"),
        (PREDICT, {"instances": ROWS, "signature_name": [1]}, "no signature"),
        (PREDICT, {"instances": [{"ads": 1}]}, "no column 'ad'. Did you mean 'ads'"),
        (PREDICT, {"instances": [ROWS[0] | {"ad": ["a", "b"]}]}, "'ad' takes one value"),
        (PREDICT, {"instances": [ROWS[0] | {"ad": {"a": 1}}]}, "'ad' has an object"),
        (PREDICT, {"instances": [ROWS[0] | {"tags": [["a"]]}]}, "'tags' has a list of lists"),
        (PREDICT, {"instances": [ROWS[0] | {"ad": {"b64": "é"}}]}, "'ad' has a 'b64' value"),
        (PREDICT, {"inputs": COLUMNS | {"ad": ["a", "b"]}}, "differ in length: {'ad': 2,"),
        (f"{MODEL}:regress", {"context": {"ad": 1}, "examples": ROWS}, "'ad' is in both"),
        (INFER, {"inputs": [3]}, "inputs.0: Input should be"),
        (INFER, tensors(shape=[-4]), "of 'hour'"),
        (INFER, tensors(shape=[5]), "'hour' has 4 values"),
        (INFER, tensors(datatype="INT"), "'hour' has the unknown datatype"),
        (INFER, tensors(data=[1, 2, 3, "4"]), "'hour' has values that are not INT64"),
        (INFER, tensors(data=None), "'hour' needs a list"),
        (INFER, tensors(name="ad"), "'ad' twice"),
        (INFER, tensors(parameters={"binary_data_size": 32}), "binary data of 'hour'"),
        (INFER, tensors() | {"outputs": [{"name": "score"}]}, "no output 'score'"),
    ],
)
def test_a_wrong_request_gets_a_400_that_names_its_fault(server, path, body, message):
    reply = server.call(path, body)
    assert reply.status == 400 and message in reply.body["error"]


@pytest.mark.parametrize(
    ("datatype", "data"),
    [("INT64", bytes(31)), ("INT64", bytes(40)), ("BYTES", struct.pack("<I", 2**32 - 1) * 4)],
)
def test_binary_data_must_fill_its_tensor(server, datatype, data):
    text = json.dumps(tensors(datatype=datatype, parameters={"binary_data_size": len(data)}))
    reply = server.call(INFER, text.encode() + data, inference_header_content_length=str(len(text)))
    assert reply.status == 400 and "'hour'" in reply.body["error"]


@pytest.mark.parametrize(
    "path",
    [
        "/v1/models/other",
        "/v1/models/..%2Frun-v2",
        "/v1/models/%0Aforged",
        f"{MODEL}/versions/2",
        f"{MODEL}/versions/{'9' * 5000}",
        "/forged",
    ],
    ids=lambda path: path[:40],
)
def test_other_names_are_not_found(server, path):
    reply = server.call(path)
    assert reply.status == 404 and reply.body["error"]


def test_no_text_of_a_request_reaches_the_log_or_the_metrics(server):
    forged = 'forged"\n\x1b[2J'
    row = dict.fromkeys([*NAMES, forged], forged)
    assert server.call(PREDICT, {"instances": [row]}).status == 200
    assert server.call("/v1/models/forged:predict", b"{}").status == 404
    assert server.call(PREDICT).status == 405
    with server.connect() as connection:
        connection.sendall(b"CONNECT forged:1 HTTP/1.1\r\n\r\n")
        assert reply_on(connection).status == 400
    assert "forged" not in server.call("/metrics").body.decode() + "".join(server.log)


# Limits


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (PREDICT, {"inputs": ROWS[0] | {"hour": [1] * 5001}}, "limit of 5,000"),
        (PREDICT, {"instances": [{}] * 5001}, "limit of 5,000"),
        (PREDICT, {"inputs": ROWS[0] | {"hour": [1] * 5000, "town": "a|" * 999}}, "'town' comes"),
        (PREDICT, {"inputs": dict.fromkeys(map(str, range(10_001)), 0)}, "10,000 columns"),
        (PREDICT, b"[" * 100_000, "nested"),
        (INFER, tensors(shape=[10**12, 0], data=[]), "limit of 5,000"),
        (INFER, tensors(shape=[4, 10**12, 0], data=[]), "'hour' comes"),
    ],
    ids=range(7),
)
def test_too_much_gets_a_413(server, path, body, message):
    reply = server.call(path, body)
    assert reply.status == 413 and message in reply.body["error"]


def test_a_large_body_is_refused_however_it_comes(server):
    with server.connect() as connection:
        connection.sendall(post_head(PREDICT, MAX_BODY_BYTES + 1))
        assert reply_on(connection).status == 413
    assert server.call(PREDICT, iter([b" " * 1000] * 201)).status == 413
    assert server.call(PREDICT, gzip.compress(b" " * 10**7), content_encoding="gzip").status == 413
    assert server.call(PREDICT, b"{}", content_encoding="gzip").status == 400
    assert server.call(PREDICT, b"{}", content_encoding="br").status == 415
    with server.connect() as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nx: " + b"x" * 2**16)
        assert b"headers are over" in reply_on(connection).body


def send_all(server, bodies):
    """Sends each on its own connection, holding the last byte back so that all arrive together."""
    connections = [server.connect() for _ in bodies]
    for connection, body in zip(connections, bodies, strict=True):
        text = json.dumps(body).encode()
        connection.sendall(post_head(PREDICT, len(text) + 1) + text)
    for connection in connections:
        connection.sendall(b" ")
    try:
        return list(map(reply_on, connections))
    finally:
        for connection in connections:
            connection.close()


def test_requests_are_joined_and_each_gets_its_own_scores(server):
    shared = {"inputs": ROWS[1] | {"ad": ["ad1"] * 3}}
    bodies = [*({"instances": [row]} for row in ROWS), shared, {"instances": [{}]}] * 20
    before = server.metrics()
    replies = send_all(server, bodies)
    for first in range(0, len(bodies), 6):
        *singles, three, wrong = replies[first : first + 6]
        assert_scores([reply.body["predictions"][0] for reply in singles])
        assert_scores(three.body["outputs"], SCORES[[1, 1, 1]])
        assert wrong.status == 400
    after = server.metrics()
    assert after["oarlock_batch_rows_sum",] - before["oarlock_batch_rows_sum",] == 140
    assert after["oarlock_batch_rows_count",] - before["oarlock_batch_rows_count",] < 100


def test_a_full_queue_refuses_and_then_recovers(server):
    replies = send_all(server, [{"inputs": ROWS[0] | {"hour": [3] * 5000}}] * 40)
    assert {reply.status for reply in replies} == {200, 503}
    for reply in replies:
        if reply.status == 200:
            assert_scores(reply.body["outputs"], np.full(5000, SCORES[0]))
        else:
            assert reply.headers["retry-after"] == "1"
    assert_scores(server.call(PREDICT, {"instances": ROWS}).body["predictions"])


def test_slow_clients_hold_up_no_one_and_are_dropped(server):
    starts = [b"\r\n", b"POST /v1/mod", post_head(PREDICT, 100) + b"{"] * 5
    # Together these fill the room for large bodies.
    starts += [post_head(PREDICT, MAX_BODY_BYTES) + bytes(MAX_BODY_BYTES - 1)] * 8
    waiting = [server.connect() for _ in starts]
    for connection, start in zip(waiting, starts, strict=True):
        connection.sendall(start)
    assert_scores(server.call(PREDICT, {"instances": ROWS}).body["predictions"])
    trickling = waiting[1]
    deadline = time.monotonic() + 60
    while waiting:
        assert time.monotonic() < deadline
        for connection in select.select(waiting, [], [], 0.2)[0]:
            waiting.remove(connection)
            connection.close()
        if trickling in waiting:
            trickling.sendall(b"x")
    assert server.call(PREDICT, {"instances": ROWS, "padding": "x" * 150_000}).status == 200


# Metrics and compilation


def test_metrics_count_missing_and_unknown_values(server):
    before = server.metrics()
    server.call(PREDICT, {"instances": [*ROWS, ROWS[0] | {"price": "cheap"}]})
    server.call(PREDICT, b"{")
    after = server.metrics()

    def rise(*key):
        return after[key] - before.get(key, 0)

    missing = {name: rise("oarlock_missing_values_total", name) for name in NAMES}
    assert missing == dict.fromkeys(NAMES, 0) | {"ad": 1, "price": 1, "day": 1, "tags": 1}
    unknown = {name: rise("oarlock_unknown_values_total", name) for name in NAMES}
    assert unknown == dict.fromkeys(NAMES, 0) | {"site": 1, "price": 1, "tags": 1}
    assert rise("oarlock_rows_total") == 5
    share = after["oarlock_unknown_values_total", "site"] / after["oarlock_rows_total",]
    assert after["oarlock_unknown_share", "site"] == share
    assert rise("oarlock_requests_total", "predict", "400") == 1
    assert rise("oarlock_request_duration_seconds_count", "predict") == 1
    assert after["oarlock_model_version", "visits"] == 1


def test_nothing_is_compiled_once_the_server_is_ready(server):
    for rows in 1, 2, 9, 65, 513, 5000:
        assert server.call(PREDICT, {"inputs": ROWS[0] | {"hour": [1] * rows}}).status == 200
    before, _, after = "".join(server.log).partition("Serving version")
    assert "Compiling" in before and "Compiling" not in after
