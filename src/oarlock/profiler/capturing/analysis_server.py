"""The server behind `oarlock profile serve`. It speaks tensorflow.ProfileAnalysis.

Clients can list the captures in one folder, fetch reports of them, and have new ones taken from a
fixed list of workers. They cannot make it touch another folder or call another host.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import grpc
from google.protobuf.message import Message

from oarlock._base import remote
from oarlock._base.checks import describe_error, suggest
from oarlock.profiler import sessions
from oarlock.profiler.analysis.summary import Summary
from oarlock.profiler.capturing import _workers, protocol, rpc
from oarlock.profiler.capturing.protocol import messages
from oarlock.profiler.formats.files import load
from oarlock.profiler.render.chrome_trace import chrome_trace
from oarlock.profiler.render.json_report import json_attributes, json_report
from oarlock.profiler.render.page import profile_page


class _Tool(NamedTuple):
    """A view of a capture that a client can ask for."""

    output_format: str
    render: Callable[[Summary], bytes]


def _json_tool(*attributes: str) -> _Tool:
    return _Tool("json", lambda profile: json.dumps(json_attributes(profile, attributes)).encode())


_TOOLS = {
    "report": _Tool("json", lambda profile: json.dumps(json_report(profile)).encode()),
    "op_profile": _json_tool("by_category", "by_program"),
    "framework_op_stats": _json_tool("framework_ops"),
    "trace_viewer": _Tool("json", chrome_trace),
    "page": _Tool("blob", profile_page),
}
#: This tool gives one host's file as it is.
_RAW_FILE_TOOL = "xplane.pb"


class AnalysisServer(rpc.Server):
    """Serves the captures in a folder. It ignores any folder that a request names.

    Args:
        address: A port on loopback, or HOST:PORT.
        folder: A log folder, with its captures under plugins/profile/.
        workers: The only jobs that clients may have it capture.

    Raises:
        ValueError: There are neither captures nor workers.
    """

    def __init__(self, address: str, folder: str, workers: Sequence[str]) -> None:
        self._folder = folder
        self._workers = _workers.parse_workers(workers) if workers else []
        if workers:
            sessions.prepare(folder)
        elif not sessions.sessions(folder):
            raise ValueError(
                f"{folder} has no captures under plugins/profile/, and no worker is named."
            )
        # There is one capture and one conversion at a time, which bounds the memory.
        self._capture_lock = threading.Lock()
        self._conversion_lock = threading.Lock()
        methods = {
            "NewSession": self._new_session,
            "EnumSessions": self._enum_sessions,
            "GetSessionToolData": self._tool_data,
        }
        handlers = {name: _with_errors_in_reply(name, method) for name, method in methods.items()}
        super().__init__(address, protocol.ANALYSIS_SERVICE, handlers)

    def _new_session(self, request: Message) -> Message:
        """Captures from the workers that the request names, or from all of them."""
        workers = self._requested_workers(request.hosts)
        duration_s = protocol.duration_of(request.request)
        python = request.request.opts.python_tracer_level > 0
        if not self._capture_lock.acquire(blocking=False):
            raise ValueError("Another capture is under way.")
        try:
            session = request.session_id or sessions.new_session(self._folder)
            path = self._session_path(session)
            if sessions.files_in(path):
                raise ValueError(f"The session {session} exists already.")
            with _workers.connect_all(workers) as channels:
                profile_request = protocol.profile_request(session, duration_s, python)
                replies = _workers.profile_all(channels, profile_request)
            for worker, data in replies.profiles.items():
                file = sessions.file_path(path, worker)
                self._check_inside(file)
                remote.write(file, data)
        finally:
            self._capture_lock.release()
        return messages.NewSessionResponse(
            empty_trace=not replies.profiles, error_message=" ".join(replies.errors.values())
        )

    def _requested_workers(self, hosts: Sequence[str]) -> list[str]:
        """The workers among some hosts, or all if there is none. Any other host is a ValueError."""
        if not self._workers:
            raise ValueError("This server has no workers. Start it with --worker HOST:PORT.")
        # XProf's client calls the first of the hosts that it lists, so it lists this server too.
        _, port = rpc.parse_address(self.address)
        this_server = {self.address, f"localhost:{port}", f"127.0.0.1:{port}"}
        requested = []
        for host in [rpc.normalize_address(host) for host in hosts]:
            if host in self._workers:
                requested.append(host)
            elif host not in this_server:
                raise ValueError(f"{host} is not among this server's workers.")
        return requested or self._workers

    def _enum_sessions(self, request: Message) -> Message:
        """Lists the captures, each with the tools that can be applied to it."""
        reply = messages.EnumSessionsResponse()
        for session in sessions.sessions(self._folder):
            path = sessions.session_path(self._folder, session)
            files = sessions.files_in(path) if self._is_inside(path) else []
            if not files:
                continue
            tools = list(_TOOLS)
            if files[0].endswith(sessions.XPLANE_SUFFIX):
                tools.append(_RAW_FILE_TOOL)
            reply.sessions.add(session_id=session, available_tools=tools)
        return reply

    def _tool_data(self, request: Message) -> Message:
        """Applies a tool to a capture, or to one of its hosts."""
        files = self._files_by_host(request.session_id, request.host_name)
        name = request.tool_name
        with self._conversion_lock:
            if name == _RAW_FILE_TOOL:
                output = _read_only_xplane(files)
                return messages.GetSessionToolDataResponse(output_format="proto", output=output)
            if name not in _TOOLS:
                hint = suggest(name, [*_TOOLS, _RAW_FILE_TOOL])
                raise ValueError(f"There is no tool {name!r:.200}. {hint}")
            traces = [load(file) for file in files.values()]
            output = _TOOLS[name].render(Summary(request.session_id, traces, hardware=None))
            return messages.GetSessionToolDataResponse(
                output_format=_TOOLS[name].output_format, output=output
            )

    def _files_by_host(self, session: str, host: str) -> dict[str, str]:
        """A session's files: that of one host, or all of them if `host` is empty."""
        files = {}
        for file in sessions.files_in(self._session_path(session)):
            self._check_inside(file)
            files[sessions.host_of(file)] = file
        if not files:
            raise ValueError(f"There is no session {session}.")
        if not host:
            return files
        # The colon of HOST:PORT was replaced when the file was named.
        name = sessions.host_of(sessions.file_path("", host))
        if name not in files:
            raise ValueError(f"{session} has no host {host!r:.200}. {suggest(name, files)}")
        return {name: files[name]}

    def _session_path(self, session: str) -> str:
        path = sessions.session_path(self._folder, session)
        self._check_inside(path)
        return path

    def _is_inside(self, path: str) -> bool:
        """A session's name cannot lead out of the folder, but a link in the folder could."""
        root = os.path.join(os.path.realpath(self._folder), "")
        return remote.is_remote(path) or os.path.realpath(path).startswith(root)

    def _check_inside(self, path: str) -> None:
        if not self._is_inside(path):
            raise ValueError(f"{os.path.basename(path)} leads outside this server's folder.")


def _read_only_xplane(files: Mapping[str, str]) -> bytes:
    """The contents of the one .xplane.pb file among some files by host."""
    path, *others = files.values()
    if others or not path.endswith(sessions.XPLANE_SUFFIX):
        raise ValueError(f"Name one host that has an {_RAW_FILE_TOOL} file, of {', '.join(files)}.")
    with sessions.open_file(path) as file:
        # One byte too many makes gRPC refuse the reply, so a file is never sent cut short.
        return file.read(rpc.MAX_REPLY_BYTES + 1)


def _with_errors_in_reply(name: str, method: Callable[[Message], Message]) -> rpc.Handler:
    """This service reports an error in the reply's `error_message`, and not as a status."""

    def handle(request: Message, context: grpc.ServicerContext) -> Message:
        try:
            return method(request)
        except (OSError, ValueError) as error:
            return protocol.signature_of(name).response(error_message=describe_error(error))

    return handle
