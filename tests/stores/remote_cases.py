import functools
import http.server
import json
import os
import socket
import threading
from pathlib import Path

import fsspec.config
import pytest
import s3fs

import oarlock as ol
from oarlock._base import object_stores, remote
from oarlock.training.folder import Folder
from tests.training.models import assert_equal, line


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path, bucket):
    # Brackets would be a pattern to most of fsspec's methods.
    return f"{tmp_path if request.param == 'local' else bucket}/a b[1]é"


def test_a_folders_small_files(place):
    folder = Folder(place + "/")
    assert (folder.location, folder.names()) == (place + "/", set())
    with pytest.raises(FileNotFoundError, match=r"config\.toml"):
        folder.read("config.toml")
    for name, contents in ("config.toml", b"old"), ("config.toml", b"new"), ("sub/empty", b""):
        folder.write(name, contents)
    Folder(place + "-sibling").write("other", b"")
    assert folder.names() == {"config.toml", "sub"}
    assert (folder.read("config.toml"), folder.read("sub/empty")) == (b"new", b"")


def test_files_and_folders_go_up_and_come_back(place):
    files = {"x.csv.gz": b"1", "deep/er/*": b"2", "empty": b""}
    with remote.uploading(place) as local:
        for name, contents in files.items():
            remote.write(local / name, contents)
    with remote.uploading(f"{place}/x.csv") as local:
        local.write_bytes(b"3")
    with remote.fetched(place) as local:
        found = {str(p.relative_to(local)): p.read_bytes() for p in local.rglob("*") if p.is_file()}
    assert found == files | {"x.csv": b"3"}
    with remote.fetched(f"{place}/x.csv") as local:
        assert (local.name, local.read_bytes()) == ("x.csv", b"3")
    assert local.exists() != remote.is_remote(place)


def test_nothing_is_uploaded_after_an_error_which_stays_as_it_was(bucket, s3):
    with pytest.raises(KeyError), remote.reaching(bucket), remote.uploading(f"{bucket}/x") as x:
        x.write_bytes(b"half")
        raise KeyError
    assert not s3.find(bucket)
    with pytest.raises(FileNotFoundError, match=f"{bucket}/x"), remote.fetched(f"{bucket}/x"):
        pass


def test_a_key_with_the_right_to_only_its_own_prefix(bucket, server):
    server.refuses = lambda method, path: method == "HEAD" and path.count("/") == 1
    Folder(f"{bucket}/run").write("a", b"1")
    assert Folder(f"{bucket}/run").read("a") == b"1"


@pytest.fixture
def new_client(monkeypatch):
    """Forgets the clients, which have read the environment already."""
    monkeypatch.setattr(object_stores, "_reached", set())
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("bucket", "There is no bucket"),
        ("keys", "locate credentials. Check AWS_ACCESS_KEY_ID"),
        ("rights", "Access Denied. Check AWS_ACCESS_KEY_ID"),
        ("closed", "Could not connect"),
        ("silent", "does not answer"),
    ],
)
def test_a_store_that_is_out_of_reach(bucket, server, monkeypatch, new_client, fault, message):
    url = f"{bucket}{'-absent' * (fault == 'bucket')}/run"
    server.refuses = lambda method, path: fault == "rights"
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if fault == "keys":
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        if fault in ("closed", "silent"):
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{other.getsockname()[1]}")
        if fault == "silent":
            monkeypatch.setattr(object_stores, "_FIRST_ANSWER_S", 0.5)
            other.listen()
        with pytest.raises(OSError, match=message) as caught:
            line(folder=url)
    assert url in str(caught.value) and not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("url", "message"), [("ftp://127.0.0.1/run", "only s3://"), ("s3://", "names no bucket")]
)
def test_a_url_of_no_store(url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in {"folder": url}, {"warm_start": ol.training.WarmStart(url)}:
        with pytest.raises(ValueError, match=message):
            line(**options)
    assert not os.listdir()


def test_tensorflows_checkpoints(bucket, s3):
    local = Path(__file__).parents[1] / "training/tensorflow"
    s3.put(str(local), f"{bucket}/tf", recursive=True)
    for name in "estimator", "shards/ckpt", "saved_model/":
        read = functools.partial(ol.training.read_tensorflow, partition_strategy="div")
        assert_equal(dict(read(f"{bucket}/tf/{name}")), dict(read(local / name)))
    with pytest.raises(ValueError, match="There is no TensorFlow checkpoint"):
        ol.training.read_tensorflow(f"{bucket}/tf/none")


def test_a_reader_takes_its_share_of_a_pattern(bucket, s3):
    for day in range(3):
        s3.pipe_file(f"{bucket}/logs/day-{day}.csv", f"day\n{day}\n".encode())
    reader = ol.Reader(f"{bucket}/logs/day-*.csv", {"day": int}, 5, shuffle=False, shard=(0, 2))
    assert [batch.to_pydict() for batch in reader()] == [{"day": [0, 2]}]


def test_of_two_conditional_writes_only_the_first_succeeds(place):
    remote.write(f"{place}/other", b"")
    remote.create(f"{place}/lease", b"first")
    with pytest.raises(FileExistsError):
        remote.create(f"{place}/lease", b"second")
    assert remote.read(f"{place}/lease") == b"first"


class EmptyBucket(http.server.BaseHTTPRequestHandler):
    """GCS's JSON API for a key that may list the objects of "empty", but not read the bucket."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/storage/v1/b/").rstrip("/")
        status = {"empty": 403, "empty/o": 200}.get(path, 404)
        error = {"error": {"code": status, "message": "Refused"}}
        body = json.dumps({"kind": "storage#objects"} if status == 200 else error).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_an_empty_gcs_bucket_with_only_the_rights_to_its_objects(monkeypatch):
    # These keep the client from looking for credentials and for the gRPC service.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyBucket) as gcs:
        threading.Thread(target=gcs.serve_forever, daemon=True).start()
        settings = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{gcs.server_port}"}
        monkeypatch.setitem(fsspec.config.conf, "gs", settings)
        assert remote.names("gs://empty/run") == set()
        with pytest.raises(OSError, match="There is no bucket 'absent'"):
            remote.names("gs://absent/run")
        gcs.shutdown()
