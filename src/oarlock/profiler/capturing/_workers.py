"""Calls the profile servers of all workers of a job at once, and saves the profiles they send.

A worker is known by its address, as HOST:PORT. Channels, calls and results are all kept in
dictionaries by that address.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc
from google.protobuf.message import DecodeError, Message

from oarlock._base import remote
from oarlock.profiler import sessions
from oarlock.profiler.capturing import protocol, rpc
from oarlock.profiler.capturing.protocol import messages
from oarlock.profiler.formats.xplane import has_operations

#: How long a job may take to gather and send a profile, beyond the time for which it records.
GATHERING_TIMEOUT_S = 120
#: How long a job may take to answer a call that needs no work.
_ANSWER_TIMEOUT_S = 5


@dataclass
class Replies:
    """What the workers sent. One on which nothing ran is in neither dictionary.

    Attributes:
        profiles: The serialized XSpace of each worker that ran any operation.
        errors: A sentence for each worker whose call failed.
        was_interrupted: Whether Ctrl-C ended the capture early.
    """

    profiles: dict[str, bytes] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    was_interrupted: bool = False

    def explain_missing(self, workers: Sequence[str]) -> list[str]:
        """A sentence for each of the workers that sent no profile."""
        missing = [worker for worker in workers if worker not in self.profiles]
        return [self.errors.get(worker, f"No operation ran on {worker}.") for worker in missing]


class Saved(NamedTuple):
    """The folders of the captures that were written, and warnings about workers that they lack."""

    paths: list[str]
    warnings: list[str]


def parse_workers(addresses: str | Sequence[str]) -> list[str]:
    """The distinct addresses in one or several, each of which may be a list with commas."""
    given = [addresses] if isinstance(addresses, str | int) else addresses
    parts = [part.strip() for address in given for part in str(address).split(",")]
    if not parts:
        raise ValueError("Name at least one worker, as HOST:PORT.")
    return list(dict.fromkeys(rpc.normalize_address(part) for part in parts))


@contextlib.contextmanager
def connect_all(
    workers: Sequence[str], *, must_answer: bool = True
) -> Iterator[dict[str, grpc.Channel]]:
    """Opens a channel to each worker.

    With `must_answer`, one that does not answer is a ConnectionError at once, so that a mistyped
    address does not cost a whole capture.
    """
    with contextlib.ExitStack() as stack:
        channels = {worker: stack.enter_context(rpc.connect(worker)) for worker in workers}
        if must_answer:
            # Ending a session that nobody has begun does nothing, so it serves as a ping.
            errors = _terminate(channels, "oarlock-probe")
            if errors:
                raise ConnectionError(" ".join(errors))
        yield channels


def call_all(
    channels: Mapping[str, grpc.Channel], method: str, request: Message, timeout_s: float
) -> dict[str, grpc.Future]:
    """Starts the same call on every channel, and returns without waiting for the replies."""
    return {
        worker: rpc.start_call(channel, method, request, timeout_s)
        for worker, channel in channels.items()
    }


def profile_all(channels: Mapping[str, grpc.Channel], request: Message) -> Replies:
    """Sends a ProfileRequest to all workers, and waits. Ctrl-C has them send what they have."""
    timeout_s = protocol.duration_of(request) + GATHERING_TIMEOUT_S
    calls = call_all(channels, "Profile", request, timeout_s)
    was_interrupted = False
    try:
        for call in calls.values():
            # This waits for the call, and does not raise if the call failed.
            call.exception()
    except KeyboardInterrupt:
        _terminate(channels, request.session_id)
        was_interrupted = True
    replies = replies_of(calls, protocol.LATEST_PROFILE)
    replies.was_interrupted = was_interrupted
    return replies


def replies_of(calls: Mapping[str, grpc.Future], profile_name: str) -> Replies:
    """Waits for calls that return a ProfileResponse, and takes the named profile from each."""
    replies = Replies()
    for worker, call in calls.items():
        error = error_of(worker, call)
        if error is not None:
            replies.errors[worker] = error
            continue
        data = _profile_in(call.result(), profile_name)
        try:
            if has_operations(data):
                replies.profiles[worker] = data
        except DecodeError:
            replies.errors[worker] = f"{worker} sent a damaged profile."
    return replies


def error_of(worker: str, call: grpc.Future) -> str | None:
    """Waits for a call, and says why it failed. It returns None if the call succeeded."""
    match call.code():
        case grpc.StatusCode.OK:
            return None
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.DEADLINE_EXCEEDED:
            return (
                f"No profile server answers at {worker}. A job starts one with --profile-server or "
                "oarlock.profiler.start_server, and listens on loopback unless it names a host."
            )
        case grpc.StatusCode.NOT_FOUND:
            return f"{worker} does not record continuously. Begin with `oarlock profile start`."
        case grpc.StatusCode.UNIMPLEMENTED:
            return f"{worker} is a gRPC server, but not a job's profile server."
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return f"{worker} is busy, or its profile is over 1 GiB. Capture a shorter time."
    return f"{worker}: {call.details()}"


def errors_of(calls: Mapping[str, grpc.Future]) -> list[str]:
    """Waits for some calls, and says why each that failed did."""
    errors = (error_of(worker, call) for worker, call in calls.items())
    return [error for error in errors if error is not None]


def save_captures(folder: remote.Location, captures: Sequence[Mapping[str, bytes]]) -> list[str]:
    """Writes each capture, which is profiles by worker, as a new session. Returns their folders."""

    def write_all(root: str) -> list[str]:
        paths = []
        for profiles in captures:
            path = sessions.session_path(root, sessions.new_session(root))
            for worker, data in profiles.items():
                remote.write(sessions.file_path(path, worker), data)
            paths.append(path)
        return paths

    return sessions.write_or_keep(write_all, folder)


def _profile_in(reply: Message, name: str) -> bytes:
    """A server sends the latest profile as `xspace` if it knows that field, or else by name."""
    if name == protocol.LATEST_PROFILE and reply.xspace:
        return reply.xspace
    return next((tool.data for tool in reply.tool_data if tool.name == name), b"")


def _terminate(channels: Mapping[str, grpc.Channel], session: str) -> list[str]:
    """Ends a session on all workers, and returns the errors."""
    request = messages.TerminateRequest(session_id=session)
    return errors_of(call_all(channels, "Terminate", request, _ANSWER_TIMEOUT_S))
