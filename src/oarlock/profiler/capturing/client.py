"""Captures from running jobs. It works with Oarlock's servers and with JAX's own."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import grpc

from oarlock._base import remote
from oarlock._base.checks import check_integer
from oarlock.profiler import sessions
from oarlock.profiler.capturing import _workers, protocol
from oarlock.profiler.capturing._monitor import monitor_response
from oarlock.profiler.capturing._workers import Saved
from oarlock.profiler.capturing.protocol import messages


def capture(
    addresses: str | Sequence[str],
    folder: remote.Location,
    *,
    duration_s: float = protocol.DEFAULT_DURATION_S,
    attempts: int = 3,
    python: bool = False,
) -> str:
    """Profiles the workers of a running job, all at once.

    Ctrl-C ends the capture early and keeps it. If only some workers send a profile, each of the
    others is named in a warning.

    Args:
        addresses: The HOST:PORT of each worker's profile server.
        folder: A log folder, which may be in s3:// or gs://. The capture goes under its
            plugins/profile/, where TensorBoard looks.
        duration_s: How many seconds to record, up to 60.
        attempts: How many times in all to try, while nothing runs on any worker.
        python: Whether to record every call of a Python function too, which slows those calls.

    Returns:
        The capture's folder, for `read`.

    Raises:
        ValueError: An argument is invalid, or no operation ran in any attempt.
        ConnectionError: A worker does not answer at the start, or none sends a profile and one
            fails.
        OSError: The folder cannot be written. If the profile had been taken, the error says in
            which temporary folder it is kept.
    """
    protocol.check_duration("duration_s", duration_s)
    check_integer("attempts", attempts, 1)
    saved = fetch_capture(addresses, folder, duration_s, attempts, python)
    for text in saved.warnings:
        warnings.warn(text, stacklevel=2)
    return saved.paths[0]


def fetch_capture(
    addresses: str | Sequence[str],
    folder: remote.Location,
    duration_s: float,
    attempts: int,
    python: bool,
) -> Saved:
    """Does what `capture` does, but leaves the caller to check the numbers and show warnings."""
    workers = _workers.parse_workers(addresses)
    with _workers.connect_all(workers) as channels:
        sessions.prepare(folder)
        for _ in range(attempts):
            request = protocol.profile_request(sessions.new_session(folder), duration_s, python)
            replies = _workers.profile_all(channels, request)
            if replies.profiles or replies.errors or replies.was_interrupted:
                break
    if replies.profiles:
        paths = _workers.save_captures(folder, [replies.profiles])
        return Saved(paths, replies.explain_missing(workers))
    if replies.errors:
        raise ConnectionError(" ".join(replies.errors.values()))
    raise ValueError(
        f"No operation ran on {', '.join(workers)} during the capture, so nothing is written. "
        "Try while the job takes steps, or with a longer duration or more attempts."
    )


def monitor(addresses: Sequence[str], duration_s: float, samples: int) -> Iterator[str]:
    """Yields a line with the step time and the waits, for each sample of each worker.

    Raises:
        ConnectionError: A worker fails or does not answer.
    """
    workers = _workers.parse_workers(addresses)
    with _workers.connect_all(workers) as channels:
        for _ in range(samples):
            for worker, text in _sample(channels, duration_s):
                yield f"{worker}  {text}" if len(workers) > 1 else text


def _sample(channels: Mapping[str, grpc.Channel], duration_s: float) -> Iterator[tuple[str, str]]:
    """Takes one sample, and yields each worker with its line."""
    request = messages.MonitorRequest(
        duration_ms=round(duration_s * 1000), monitoring_level=2, timestamp=True
    )
    timeout_s = duration_s + _workers.GATHERING_TIMEOUT_S
    calls = _workers.call_all(channels, "Monitor", request, timeout_s)
    # JAX's own server has no Monitor method, so it is asked for a profile, which is summed up here.
    without_monitor = {
        worker: channels[worker]
        for worker, call in calls.items()
        if call.code() == grpc.StatusCode.UNIMPLEMENTED
    }
    profile_request = protocol.profile_request("monitor", duration_s, python=False)
    replies = _workers.profile_all(without_monitor, profile_request)
    if replies.was_interrupted:
        # A sample that was cut short is of no use, so Ctrl-C ends the monitoring after all.
        raise KeyboardInterrupt
    for worker, call in calls.items():
        is_summed_here = worker in without_monitor
        error = replies.errors.get(worker) if is_summed_here else _workers.error_of(worker, call)
        if error is not None:
            raise ConnectionError(error)
        if is_summed_here:
            response = monitor_response(replies.profiles.get(worker, b""), with_time=True)
        else:
            response = call.result()
        yield worker, response.data.strip()
