"""Captures from running jobs: ours, and those of `jax.profiler.start_server`."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from oarlock._base import remote
from oarlock._base.checks import check_integer
from oarlock.profiler import rpc, sessions, xplane
from oarlock.profiler._monitor import summarize
from oarlock.profiler._wire import messages

#: For a job to gather and send a profile, beyond the time that it records.
GRACE_S = 120
#: For a job's answer to a call that takes no time.
_ANSWER_S = 5


class Outcome(NamedTuple):
    #: By address: the data of each worker that ran anything, and what went wrong at the others.
    data: dict[str, bytes]
    errors: dict[str, str]
    is_interrupted: bool = False

    def warn_of_absent(self, workers: Sequence[str], warn: Callable[[str], None]) -> None:
        for worker in workers:
            if worker not in self.data:
                warn(self.errors.get(worker, f"No operation ran on {worker}."))


def capture(
    addresses: str | Sequence[str],
    folder: remote.Location,
    *,
    duration_s: float = rpc.DEFAULT_DURATION_S,
    attempts: int = 3,
    python: bool = False,
) -> str:
    """Profile running jobs, all at once. Returns the capture's folder, for `read`.

    Ctrl-C ends it early and keeps the data. If only some workers give any, it warns.

    Args:
        addresses: The HOST:PORT of each worker.
        folder: The capture goes under its plugins/profile/, where TensorBoard looks.
        attempts: How often to try while nothing runs on any worker.
        python: Also records every call of a Python function, which slows them.
    """
    return capture_to(
        addresses,
        folder,
        duration_s,
        attempts,
        python,
        lambda text: warnings.warn(text, stacklevel=5),
    )


def capture_to(
    addresses: str | Sequence[str],
    folder: remote.Location,
    duration_s: float,
    attempts: int,
    python: bool,
    warn: Callable[[str], None],
) -> str:
    workers, duration_s = workers_of(addresses), rpc.check_duration(duration_s)
    check_integer("attempts", attempts, 1)
    with connected(workers) as channels:
        sessions.prepare(folder)
        for _ in range(attempts):
            session = sessions.new_session(folder)
            outcome = collect(channels, request_for(session, duration_s, python))
            if outcome.data or outcome.errors or outcome.is_interrupted:
                break
    if not outcome.data:
        if outcome.errors:
            raise ConnectionError(" ".join(outcome.errors.values()))
        raise ValueError(
            f"No operation ran on {', '.join(workers)} during the capture, so nothing is written. "
            "Try while the job takes steps, or with a longer duration or more attempts."
        )
    (path,) = save(folder, outcome.data)
    outcome.warn_of_absent(workers, warn)
    return path


def save(folder: remote.Location, *captures: dict[str, bytes]) -> list[str]:
    def write(root: str, data: dict[str, bytes]) -> str:
        path = sessions.session_path(root, sessions.new_session(root))
        for worker, own in data.items():
            remote.write(sessions.file_path(path, worker), own)
        return path

    return sessions.write_or_keep(lambda root: [write(root, data) for data in captures], folder)


def monitor(addresses: Sequence[str], duration_s: float, samples: int) -> Iterator[str]:
    """A line for each sample of each worker."""
    workers, duration_s = workers_of(addresses), rpc.check_duration(duration_s)
    request = messages.MonitorRequest(
        duration_ms=round(duration_s * 1000), monitoring_level=2, timestamp=True
    )
    with connected(workers) as channels:
        for _ in itertools.repeat(None, check_integer("samples", samples, 1)):
            calls = call_all(channels, "Monitor", request, duration_s + GRACE_S)
            # JAX's own server has no Monitor, so its samples are worked out here.
            plain = {
                w: channels[w]
                for w, c in calls.items()
                if c.code() == grpc.StatusCode.UNIMPLEMENTED
            }
            outcome = collect(plain, request_for("monitor", duration_s, python=False))
            if outcome.is_interrupted:
                return
            for worker, call in calls.items():
                if (
                    error := outcome.errors.get(worker)
                    if worker in plain
                    else error_of(worker, call)
                ):
                    raise ConnectionError(error)
                reply = (
                    summarize(outcome.data.get(worker), True) if worker in plain else call.result()
                )
                yield (f"{worker}  " if len(workers) > 1 else "") + reply.data.strip()


def workers_of(addresses: str | Sequence[str]) -> list[str]:
    listed = [addresses] if isinstance(addresses, str | int) else addresses
    parts = [part.strip() for address in listed for part in str(address).split(",")]
    if not parts:
        raise ValueError("Name at least one worker, as HOST:PORT.")
    return list(dict.fromkeys(map(rpc.normalized, parts)))


@contextlib.contextmanager
def connected(workers: Sequence[str], needs_all: bool = True) -> Iterator[dict[str, Any]]:
    """A channel to each. By default all must answer, so that a mistyped one costs no capture."""
    with contextlib.ExitStack() as stack:
        channels = {worker: stack.enter_context(rpc.connect(worker)) for worker in workers}
        # Ending a session that nobody has begun does nothing.
        if needs_all and (errors := _terminate(channels, "oarlock-probe")):
            raise ConnectionError(" ".join(errors))
        yield channels


def request_for(session: str, duration_s: float, python: bool) -> Any:
    milliseconds = round(duration_s * 1000)
    options = messages.ProfileOptions(
        version=1,
        duration_ms=milliseconds,
        include_dataset_ops=True,
        host_tracer_level=2,
        device_tracer_level=1,
        python_tracer_level=int(python),
        enable_hlo_proto=True,
    )
    return messages.ProfileRequest(
        duration_ms=milliseconds,
        tools=[rpc.LATEST],
        opts=options,
        session_id=session,
        emit_xspace=True,
    )


def collect(channels: dict[str, Any], request: Any) -> Outcome:
    timeout_s, is_interrupted = rpc.duration_of(request) + GRACE_S, False
    calls = call_all(channels, "Profile", request, timeout_s)
    try:
        for call in calls.values():
            call.exception()
    except KeyboardInterrupt:
        _terminate(channels, request.session_id)
        is_interrupted = True
    return outcome_of(calls)._replace(is_interrupted=is_interrupted)


def call_all(
    channels: dict[str, Any], method: str, request: Any, timeout_s: float
) -> dict[str, Any]:
    return {w: rpc.call(channel, method, request, timeout_s) for w, channel in channels.items()}


def outcome_of(calls: dict[str, Any], name: str = rpc.LATEST) -> Outcome:
    outcome = Outcome({}, {})
    for worker, call in calls.items():
        if error := error_of(worker, call):
            outcome.errors[worker] = error
            continue
        reply = call.result()
        named = next((tool.data for tool in reply.tool_data if tool.name == name), b"")
        data = (name == rpc.LATEST and reply.xspace) or named
        try:
            if xplane.has_operations(data):
                outcome.data[worker] = data
        except DecodeError:
            outcome.errors[worker] = f"{worker} sent a damaged profile."
    return outcome


def _terminate(channels: dict[str, Any], session: str) -> list[str]:
    request = messages.TerminateRequest(session_id=session)
    calls = call_all(channels, "Terminate", request, _ANSWER_S)
    return [error for worker, call in calls.items() if (error := error_of(worker, call))]


def error_of(worker: str, call: Any) -> str | None:
    """Waits for the call."""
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
