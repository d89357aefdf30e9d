"""Runs `oarlock serve` in a process of its own, on a free port of loopback."""

import contextlib
import http.client
import json
import re
import socket
import threading
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.processes import started, wait_until


class Reply(NamedTuple):
    status: int
    #: Parsed, if it is JSON.
    body: object
    headers: http.client.HTTPMessage


class Server:
    def __init__(self, process):
        self.process = process
        self.log = []
        self.headers = {}
        self.reader = threading.Thread(target=self._read_log)
        self.reader.start()

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(line)

    def wait_for(self, text):
        """Returns the first line of the log that has this text."""
        wait_until(lambda: not self.reader.is_alive() or any(text in line for line in self.log))
        lines = [line for line in self.log if text in line]
        assert lines, "".join(self.log)
        return lines[0]

    @property
    def port(self):
        return int(re.search(r":(\d+)/v1", self.wait_for("Listening on"))[1])

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def call(self, path, body=None, **headers):
        """GETs, or POSTs `body`, which is sent as JSON if it is a dict."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = self.headers | {name.replace("_", "-"): x for name, x in headers.items()}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            return reply_of(connection.getresponse())

    def metrics(self):
        """Each sample's value, by its name and then its labels' values."""
        families = text_string_to_metric_families(self.call("/metrics").body.decode())
        return {(x.name, *x.labels.values()): x.value for f in families for x in f.samples}


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def reply_of(response):
    body = response.read()
    is_json = response.headers["content-type"] == "application/json"
    return Reply(response.status, json.loads(body) if is_json else body, response.headers)


def reply_on(connection):
    """Reads the answer to a request that was written to a socket by hand."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return reply_of(response)


@contextlib.contextmanager
def serving(model, *flags, until="Serving version", **environment):
    prefix = ["env", *(f"{name}={value}" for name, value in environment.items())]
    with started("serve", model, "--port=0", *flags, cwd=model.parent, prefix=prefix) as process:
        server = Server(process)
        try:
            server.wait_for(until)
            yield server
        finally:
            process.kill()
            server.reader.join()


def post_head(path, size, *lines):
    """The start of a request, for a test that writes to a socket by hand."""
    return "\r\n".join(
        [f"POST {path} HTTP/1.1", f"content-length: {size}", *lines, "", ""]
    ).encode()
