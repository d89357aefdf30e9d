"""A server from its start to its stop: versions, the token, and signals."""

import gc
import itertools
import json
import re
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.serving.http import _server
from oarlock.serving.http._versions import Versions
from oarlock.storage.exports import _mapping
from tests.processes import wait_until
from tests.serving.http.servers import accepts, post_head, reply_on, serving
from tests.serving.visits import EXPORT, ROWS, SCORES, STORED, assert_scores

MANIFEST = STORED.parents[1] / "examples/kubernetes_serving.yaml"
MODEL = "/v1/models/visits"
PREDICT = f"{MODEL}:predict"


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """The stored export's model before it was rounded to 8 bits, which gives other scores."""
    folder = tmp_path_factory.mktemp("exact")
    ol.load(STORED / "run-v2").export(folder)
    return folder


def flip_last_byte(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_versions_change_under_load_and_sigterm_finishes_requests(exact, tmp_path):
    folder = tmp_path / "visits"
    shutil.copytree(EXPORT, folder / "9")
    old, new = SCORES, ol.load(exact).predict(ROWS)
    assert (np.abs(old - new) > 1e-5).sum() > 1
    is_over = threading.Event()

    def keep_asking():
        """Returns the models that have answered, in turn."""
        seen = []
        while not is_over.wait(0.005):
            scores = server.call(PREDICT, {"instances": ROWS}).body["predictions"]
            seen.append("old" if np.abs(scores - old).max() < 1e-5 else "new")
            assert_scores(scores, old if seen[-1] == "old" else new)
        return [name for name, _ in itertools.groupby(seen)]

    def states():
        entries = server.call(MODEL).body["model_version_status"]
        return {entry["version"]: entry["state"] for entry in entries}

    with serving(folder, until="Listening", OARLOCK_TOKEN="secret") as server:
        # The example's probes have no token.
        *alive, ready = re.findall(r"path: ([\w/]+)", MANIFEST.read_text())
        assert {server.call(path).status for path in alive} == {200}
        wait_until(lambda: server.call(ready).status == 200)
        server.wait_for("Serving version 9.")
        for path, token in itertools.product([MODEL, "/metrics"], ["", "Bearer secre", "secret"]):
            assert server.call(path, authorization=token).status == 401
        server.headers["authorization"] = "Bearer secret"

        with ThreadPoolExecutor(2) as pool:
            clients = [pool.submit(keep_asking) for _ in range(2)]
            try:
                weights = (exact / "weights.safetensors").read_bytes()
                half_copied = shutil.copytree(exact, tmp_path / "10")
                (half_copied / "weights.safetensors").write_bytes(weights[: len(weights) // 2])
                half_copied.rename(folder / "10")
                assert "is damaged" in server.wait_for("Version 10 is refused")
                wait_until(lambda: states() == {"9": "AVAILABLE", "10": "END"})
                assert server.metrics()["oarlock_refused_versions",] == 1

                (folder / "10/weights.safetensors").write_bytes(weights)
                wait_until(lambda: states() == {"10": "AVAILABLE"})
                assert server.call(f"{MODEL}/versions/9:predict", {"instances": []}).status == 404
                shutil.rmtree(folder / "10")
                wait_until(lambda: states() == {"9": "AVAILABLE"})
            finally:
                is_over.set()
        for client in clients:
            assert client.result() in (["old", "new"], ["old", "new", "old"])

        body = json.dumps({"instances": ROWS}).encode()
        with server.connect() as in_flight:
            in_flight.sendall(post_head(PREDICT, len(body), "authorization: Bearer secret"))
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not accepts(server.port))
            in_flight.sendall(body)
            assert_scores(reply_on(in_flight).body["predictions"], old)
        assert server.process.wait(60) == 0


@pytest.fixture
def unwarmed(monkeypatch):
    monkeypatch.setattr(
        "oarlock.serving.http._ready_model.ServedReadyModel.warm_up", lambda _: None
    )


@pytest.mark.parametrize("name", ["weights.safetensors", "dense.stablehlo", "export.json"])
def test_damage_is_found_before_a_version_takes_over(tmp_path, monkeypatch, unwarmed, name):
    # As for a large model, the weights are mapped, and loading alone reads no table.
    monkeypatch.setattr(_mapping, "_MOST_COPIED", 0)
    monkeypatch.setattr(_mapping, "BLOCK_BYTES", 64)
    ol.load(EXPORT).export(tmp_path / "1", int8=True)
    flip_last_byte(shutil.copytree(tmp_path / "1", tmp_path / "2") / name)
    versions = Versions(tmp_path)
    with pytest.warns(UserWarning, match="Version 2 is refused: .* is damaged"):
        versions.refresh()
    served = versions.current
    assert served.number == 1
    # Neither is loaded again, and the user is not told again.
    versions.refresh()
    assert versions.current is served and list(versions.refused) == [2]


def test_a_loaded_version_outlives_its_files(exact, tmp_path, unwarmed):
    for name in "1", "002", "3.partial", ".4":
        shutil.copytree(exact, tmp_path / "model" / name)
    versions = Versions(tmp_path / "model")
    versions.refresh()
    served = versions.current
    assert served.number == 2
    flip_last_byte(tmp_path / "model/002/weights.safetensors")
    with pytest.warns(UserWarning, match="Version 2 is refused"):
        versions.refresh()
    shutil.rmtree(tmp_path / "model")
    versions.refresh()
    assert versions.current is served


def test_a_version_takes_its_compiled_programs_with_it():
    def count_programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    versions = Versions(EXPORT)
    versions.refresh()
    while_loaded = count_programs()
    del versions
    assert count_programs() < while_loaded


def test_a_mistake_in_the_command_names_the_way_out(oarlock, tmp_path, monkeypatch):
    for model in tmp_path, tmp_path / "absent", EXPORT.parent / "run-v2":
        assert "oarlock export RUN" in oarlock("serve", model, status=2).err
    assert "--name" in oarlock("serve", EXPORT, "--name=a/b", status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = oarlock("serve", EXPORT, "--port", taken.getsockname()[1], status=2).err
    assert "Choose another --port" in error
    monkeypatch.setenv("OARLOCK_TOKEN", "")
    assert "OARLOCK_TOKEN is empty" in oarlock("serve", EXPORT, status=2).err


@pytest.mark.wide
def test_it_stops_if_no_version_is_sound(tmp_path):
    (tmp_path / "1").mkdir()
    with serving(tmp_path, until="has no version that can be served") as server:
        assert server.process.wait(60) == 2


def test_other_addresses_than_loopback_get_a_warning_without_a_token():
    with pytest.warns(UserWarning, match="no authentication"):
        _server._announce("0.0.0.0", 8501, "visits", has_token=False)
    _server._announce("0.0.0.0", 8501, "visits", has_token=True)
    _server._announce("::1", 8501, "visits", has_token=False)
