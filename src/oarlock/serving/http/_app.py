"""The routes, as an ASGI application. A name in a route is only compared with the model's own.

It uses no web framework, since one takes longer over a request than the model does in a batch.
"""

import functools
import hmac
import os
import re
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

import prometheus_client

import oarlock
from oarlock._base import notices
from oarlock._base.types import JsonObject
from oarlock.serving.http import _open_inference, _tensorflow
from oarlock.serving.http._batcher import Batcher
from oarlock.serving.http._bodies import Bodies, Headers, Receive
from oarlock.serving.http._json import Response, respond
from oarlock.serving.http._limits import Limits, Refusal
from oarlock.serving.http._metrics import Metrics
from oarlock.serving.http._servable import Parsed
from oarlock.serving.http._versions import Version, Versions

_MODEL_PATH = re.compile(
    r"(?P<start>/v[12]/models/)(?P<name>[^/]+?)(?:/versions/(?P<version>[^/]+?))?"
    r"(?P<end>:predict|:classify|:regress|/metadata|/infer|/ready|)"
)
_MAX_MESSAGE_LENGTH = 1000
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class _Request(NamedTuple):
    headers: Headers
    receive: Receive
    #: The model and the version that the path names, if it does.
    name: str | None
    version: str | None


_Parse: TypeAlias = Callable[[_Request, bytes, Version], Parsed]


class _Route(NamedTuple):
    method: str
    #: What the metrics call it.
    label: str
    handle: Callable[[_Request], Awaitable[Response]]
    needs_token: bool = True


class App:
    """Answers for one model.

    Args:
        name: The model's name in the routes.
        versions: Has the version to serve.
        limits: Past these, requests are refused.
        token: What requests must have as a bearer token, if anything.
        is_stopping: Says whether the server has been told to stop.
    """

    def __init__(
        self,
        name: str,
        versions: Versions,
        limits: Limits,
        token: str | None,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._name = name
        self._versions = versions
        self._limits = limits
        self._token = None if token is None else os.fsencode(token)
        self._is_stopping = is_stopping
        self._bodies = Bodies(limits)
        self._metrics: Metrics = Metrics(name, versions, lambda: self._batcher.queued_rows)
        self._batcher: Batcher = Batcher(limits, self._metrics.count_batch)

        def scoring(label: str, parse: _Parse) -> _Route:
            return _Route("POST", label, functools.partial(self._score, parse))

        def tensorflow(label: str, parse: Callable[..., Parsed]) -> _Route:
            return scoring(label, lambda _, body, version: parse(body, version.model, limits))

        # A star stands for NAME, or for NAME/versions/VERSION.
        self._routes = {
            "/v1/models/*": _Route("GET", "status", self._status),
            "/v1/models/*/metadata": _Route("GET", "metadata", self._tensorflow_metadata),
            "/v1/models/*:predict": tensorflow("predict", _tensorflow.parse_predict),
            "/v1/models/*:classify": tensorflow("classify", _tensorflow.parse_classify),
            "/v1/models/*:regress": tensorflow("regress", _tensorflow.parse_regress),
            "/v2": _Route("GET", "metadata", self._server_metadata),
            "/v2/health/live": _Route("GET", "health", self._live, needs_token=False),
            "/v2/health/ready": _Route("GET", "health", self._ready, needs_token=False),
            "/v2/models/*": _Route("GET", "metadata", self._model_metadata),
            "/v2/models/*/ready": _Route("GET", "health", self._model_ready),
            "/v2/models/*/infer": scoring("infer", self._parse_infer),
            "/metrics": _Route("GET", "metrics", self._scrape),
        }

    async def __call__(
        self, scope: JsonObject, receive: Receive, send: Callable[[JsonObject], Awaitable[None]]
    ) -> None:
        start = time.perf_counter()
        path, name, version = scope["path"], None, None
        if match := _MODEL_PATH.fullmatch(path):
            path, name, version = (
                f"{match['start']}*{match['end']}",
                match["name"],
                match["version"],
            )
        route = self._routes.get(path)
        request = _Request(dict(scope["headers"]), receive, name, version)
        try:
            status, body, headers = await self._respond(route, scope["method"], request)
        except Exception as error:
            status, body, headers = _error_response(error)
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        label = "other" if route is None else route.label
        self._metrics.count_request(label, status, time.perf_counter() - start)

    async def _respond(self, route: _Route | None, method: str, request: _Request) -> Response:
        if route is None:
            raise Refusal(404, "There is no such route. Try /v1/models/NAME:predict or /v2.")
        if self._token is not None and route.needs_token:
            scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token, self._token):
                raise Refusal(401, "Send the server's token, as 'Authorization: Bearer TOKEN'.")
        if route.method != ("GET" if method == "HEAD" else method):
            allowed = [(b"allow", route.method.encode())]
            return respond({"error": f"This route takes {route.method}."}, 405, allowed)
        return await route.handle(request)

    def _find_version(self, request: _Request) -> Version:
        if request.name != self._name:
            raise Refusal(404, f"There is no such model. This server has {self._name!r}.")
        current = self._versions.current
        if current is None:
            raise Refusal(503, "The model is still being loaded. Try again shortly.")
        wanted = request.version
        if wanted is not None and wanted.lstrip("0") != str(current.number).lstrip("0"):
            raise Refusal(404, f"That version is not loaded. This server has {current.number}.")
        return current

    async def _score(self, parse: _Parse, request: _Request) -> Response:
        try:
            body = await self._bodies.read(request.receive, request.headers)
            version = self._find_version(request)
            self._batcher.check_room()
            try:
                columns, answer = parse(request, body, version)
                query = version.model.read(columns, self._limits)
            except ValueError as error:
                raise Refusal(400, str(error)) from None
            return answer(await self._batcher.predict(version.model, query))
        finally:
            self._bodies.release(request.receive)

    def _parse_infer(self, request: _Request, body: bytes, version: Version) -> Parsed:
        json_size = request.headers.get(_open_inference.JSON_SIZE_HEADER)
        identity = {"model_name": self._name, "model_version": str(version.number)}
        return _open_inference.parse_infer(body, json_size, version.model, self._limits, identity)

    async def _status(self, request: _Request) -> Response:
        number = self._find_version(request).number
        refused = () if request.version else self._versions.refused
        return respond(_tensorflow.status(number, [x for x in refused if x != number]))

    async def _tensorflow_metadata(self, request: _Request) -> Response:
        version = self._find_version(request)
        return respond(_tensorflow.metadata(self._name, version.number, version.model))

    async def _model_metadata(self, request: _Request) -> Response:
        version = self._find_version(request)
        return respond(_open_inference.metadata(self._name, version.number, version.model))

    async def _model_ready(self, request: _Request) -> Response:
        self._find_version(request)
        return respond({"name": self._name, "ready": True})

    async def _server_metadata(self, request: _Request) -> Response:
        extensions = ["binary_tensor_data"]
        return respond(
            {"name": "oarlock", "version": oarlock.__version__, "extensions": extensions}
        )

    async def _live(self, request: _Request) -> Response:
        return respond({"live": True})

    async def _ready(self, request: _Request) -> Response:
        is_ready = self._versions.current is not None and not self._is_stopping()
        # The protocol's text names this key "live", and KServe's client reads "ready".
        return respond({"live": is_ready, "ready": is_ready}, 200 if is_ready else 503)

    async def _scrape(self, request: _Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        content_type = prometheus_client.CONTENT_TYPE_PLAIN_0_0_4.encode()
        return Response(200, text, [(b"content-type", content_type)])


def _error_response(error: Exception) -> Response:
    """Both protocols answer a failure with its message under "error"."""
    if isinstance(error, Refusal):
        message = str(error)[:_MAX_MESSAGE_LENGTH]
        return respond({"error": message}, error.status, _ERROR_HEADERS.get(error.status, ()))
    # An error may quote the request, so it is escaped and kept to one line.
    cause = f"{type(error).__name__}: {str(error)[:_MAX_MESSAGE_LENGTH]!a}"
    places = [f"{x.filename}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)]
    notices.warn(f"A request failed with {cause}, at {' > '.join(places)}.")
    return respond({"error": "The server has failed. Its log says how."}, 500)
