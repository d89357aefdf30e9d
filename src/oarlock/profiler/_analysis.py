"""ProfileAnalysis: a folder of captures, and new ones from a fixed list of workers."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from oarlock._base import remote
from oarlock._base.checks import describe_error, suggest
from oarlock.profiler import _client, rpc
from oarlock.profiler import sessions as _folder
from oarlock.profiler._export import chrome_trace
from oarlock.profiler._profile import Profile, load, plain
from oarlock.profiler._wire import messages
from oarlock.profiler.page import page_of

_RAW = "xplane.pb"


def _as_json(*names: str) -> Callable[[Profile], bytes]:
    return lambda profile: json.dumps({n: plain(getattr(profile, n)) for n in names}).encode()


#: Each tool's format and output.
_TOOLS: dict[str, tuple[str, Callable[[Profile], bytes]]] = {
    "report": ("json", lambda profile: json.dumps(profile.to_dict()).encode()),
    "op_profile": ("json", _as_json("by_category", "by_program")),
    "framework_op_stats": ("json", _as_json("framework_ops")),
    "trace_viewer": ("json", chrome_trace),
    "page": ("blob", page_of),
}


class AnalysisServer(rpc.Server):
    """It ignores the folder that a request names, and uses its own."""

    def __init__(self, address: str, folder: str, workers: Sequence[str]) -> None:
        self._folder, self._workers = folder, _client.workers_of(workers) if workers else []
        if workers:
            _folder.prepare(folder)
        elif not _folder.sessions(folder):
            raise ValueError(
                f"{folder} has no captures under plugins/profile/, and no worker is named."
            )
        #: One capture and one conversion at a time, which bounds the memory.
        self._capturing, self._converting = threading.Lock(), threading.Lock()
        methods = {
            "NewSession": self._new_session,
            "EnumSessions": self._enum_sessions,
            "GetSessionToolData": self._tool_data,
        }
        super().__init__(address, rpc.ANALYSIS, {n: _replying(n, m) for n, m in methods.items()})

    def _new_session(self, request: Any) -> dict[str, Any]:
        if not self._workers:
            raise ValueError("This server has no workers. Start it with --worker HOST:PORT.")
        # XProf's client calls the first of the hosts that it lists, so it lists this server too.
        port = rpc.split(self.address)[1]
        own = {self.address, f"localhost:{port}", f"127.0.0.1:{port}"}
        hosts = [
            h for h in map(rpc.normalized, request.hosts) if h in self._workers or h not in own
        ]
        if strangers := [host for host in hosts if host not in self._workers]:
            raise ValueError(f"{strangers[0]} is not among this server's workers.")
        duration_s = rpc.duration_of(request.request)
        if not self._capturing.acquire(blocking=False):
            raise ValueError("Another capture is under way.")
        try:
            session = request.session_id or _folder.new_session(self._folder)
            if _folder.files_in(path := self._path(session)):
                raise ValueError(f"The session {session} exists already.")
            python = request.request.opts.python_tracer_level > 0
            with _client.connected(hosts or self._workers) as channels:
                outcome = _client.collect(
                    channels, _client.request_for(session, duration_s, python)
                )
            for worker, data in outcome.data.items():
                remote.write(self._inside(_folder.file_path(path, worker)), data)
        finally:
            self._capturing.release()
        return {"empty_trace": not outcome.data, "error_message": " ".join(outcome.errors.values())}

    def _enum_sessions(self, request: Any) -> dict[str, Any]:
        sessions = []
        for name in _folder.sessions(self._folder):
            path = _folder.session_path(self._folder, name)
            if self._is_inside(path) and (files := _folder.files_in(path)):
                tools = [*_TOOLS, *([_RAW] if files[0].endswith(_folder.XPLANE) else [])]
                sessions.append({"session_id": name, "available_tools": tools})
        return {"sessions": sessions}

    def _tool_data(self, request: Any) -> dict[str, Any]:
        session, tool, host = request.session_id, request.tool_name, request.host_name
        files = {_folder.host_of(f): self._inside(f) for f in _folder.files_in(self._path(session))}
        if not files:
            raise ValueError(f"There is no session {session}.")
        if host:
            name = _folder.host_of(_folder.file_path("", host))
            if name not in files:
                raise ValueError(f"{session} has no host {host!r:.200}. {suggest(name, files)}")
            files = {name: files[name]}
        with self._converting:
            if tool in _TOOLS:
                form, convert = _TOOLS[tool]
                output = convert(Profile(session, list(map(load, files.values())), None))
                return {"output_format": form, "output": output}
            if tool != _RAW:
                raise ValueError(
                    f"There is no tool {tool!r:.200}. {suggest(tool, [*_TOOLS, _RAW])}"
                )
            path, *others = files.values()
            if others or not path.endswith(_folder.XPLANE):
                raise ValueError(f"Name one host that has an {_RAW} file, of {', '.join(files)}.")
            with _folder.open_file(path) as file:
                return {"output_format": "proto", "output": file.read(rpc.MAX_REPLY_BYTES + 1)}

    def _path(self, session: str) -> str:
        return self._inside(_folder.session_path(self._folder, session))

    def _is_inside(self, path: str) -> bool:
        """A name cannot lead out of the folder, but a link in the folder could."""
        root = os.path.join(os.path.realpath(self._folder), "")
        return remote.is_remote(path) or os.path.realpath(path).startswith(root)

    def _inside(self, path: str) -> str:
        if not self._is_inside(path):
            raise ValueError(f"{os.path.basename(path)} leads outside this server's folder.")
        return path


def _replying(name: str, method: Callable[[Any], dict[str, Any]]) -> Callable[[Any, Any], Any]:
    """This service gives its errors in the reply."""
    reply = getattr(messages, f"{name}Response")

    def handle(request: Any, context: Any) -> Any:
        try:
            return reply(**method(request))
        except (OSError, ValueError) as error:
            return reply(error_message=describe_error(error))

    return handle
