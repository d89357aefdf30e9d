"""The client's side of continuous profiling, which shows what a job did before you asked."""

import warnings
from collections.abc import Mapping, Sequence

import grpc
from google.protobuf.message import Message

from oarlock._base import remote
from oarlock.profiler import sessions
from oarlock.profiler.capturing import _workers, protocol
from oarlock.profiler.capturing._workers import GATHERING_TIMEOUT_S, Saved
from oarlock.profiler.capturing.protocol import messages


def start_continuous(addresses: str | Sequence[str]) -> None:
    """Has the workers of a running job record all the time, for `snapshot`.

    A worker that does so already goes on. Until `stop_continuous`, it takes no other profile.

    Args:
        addresses: The HOST:PORT of each worker's profile server.

    Raises:
        ValueError: An address is invalid.
        ConnectionError: A worker does not answer, or is taking another profile.
    """
    request = protocol.profile_request("continuous", protocol.DEFAULT_DURATION_S, python=False)
    with _workers.connect_all(_workers.parse_workers(addresses)) as channels:
        _tell_all(channels, protocol.START_METHOD, request, grpc.StatusCode.ALREADY_EXISTS)


def stop_continuous(addresses: str | Sequence[str]) -> None:
    """Ends what `start_continuous` began, if anything. What no snapshot has fetched is dropped.

    Args:
        addresses: The HOST:PORT of each worker's profile server.

    Raises:
        ValueError: An address is invalid.
        ConnectionError: A worker does not answer. The others have stopped all the same.
    """
    with _workers.connect_all(_workers.parse_workers(addresses), must_answer=False) as channels:
        _tell_all(channels, protocol.STOP_METHOD, messages.Empty(), grpc.StatusCode.NOT_FOUND)


def snapshot(addresses: str | Sequence[str], folder: remote.Location) -> list[str]:
    """Fetches what has run lately, since `start_continuous` or the last snapshot at the earliest.

    Recording goes on. If only some workers send a profile, each of the others is named in a
    warning.

    Args:
        addresses: The HOST:PORT of each worker's profile server.
        folder: A log folder, which may be in s3:// or gs://. The captures go under its
            plugins/profile/, where TensorBoard looks.

    Returns:
        The folders of one or two captures, for `read`, with the latest last. A job begins a new
        recording at least every 30 seconds, and keeps the one before.

    Raises:
        ValueError: An address is invalid, or no operation has run.
        ConnectionError: No worker sends a profile, and one fails or does not record continuously.
        OSError: The folder cannot be written. If the profiles had been fetched, the error says in
            which temporary folder they are kept.

    Example:
        >>> import jax, jax.numpy as jnp, numpy as np
        >>> import oarlock as ol
        >>> x = np.ones((64, 64), np.float32)
        >>> square = jax.jit(jnp.matmul).lower(x, x).compile()
        >>> with ol.profiler.start_server(0) as server:  # In practice, another process.
        ...     ol.profiler.start_continuous(server.address)
        ...     _ = square(x, x).block_until_ready()
        ...     paths = ol.profiler.snapshot(server.address, "logs")
        ...     ol.profiler.stop_continuous(server.address)
        >>> ol.profiler.read(paths[-1]).ops[0].category
        'matmul'
    """
    saved = fetch_snapshot(addresses, folder)
    for text in saved.warnings:
        warnings.warn(text, stacklevel=2)
    return saved.paths


def fetch_snapshot(addresses: str | Sequence[str], folder: remote.Location) -> Saved:
    """Does what `snapshot` does, but returns the warnings for the caller to show."""
    workers = _workers.parse_workers(addresses)
    with _workers.connect_all(workers, must_answer=False) as channels:
        # A job hands its recordings over only once, so the folder must be ready first.
        sessions.prepare(folder)
        method = protocol.SNAPSHOT_METHOD
        calls = _workers.call_all(channels, method, messages.Empty(), GATHERING_TIMEOUT_S)
        earlier = _workers.replies_of(calls, protocol.EARLIER_PROFILE)
        latest = _workers.replies_of(calls, protocol.LATEST_PROFILE)
    captures = [replies.profiles for replies in (earlier, latest) if replies.profiles]
    if not captures:
        if latest.errors:
            raise ConnectionError(" ".join(latest.errors.values()))
        raise ValueError(
            f"No operation has run on {', '.join(workers)} since the start or the last snapshot, "
            "so nothing is written."
        )
    paths = _workers.save_captures(folder, captures)
    for hanging in earlier.profiles.keys() - latest.profiles.keys():
        latest.errors.setdefault(hanging, f"Nothing has run on {hanging} since {paths[0]}.")
    return Saved(paths, latest.explain_missing(workers))


def _tell_all(
    channels: Mapping[str, grpc.Channel],
    method: str,
    request: Message,
    already_done: grpc.StatusCode,
) -> None:
    """Calls all workers. Any failure but the status `already_done` is a ConnectionError."""
    calls = _workers.call_all(channels, method, request, GATHERING_TIMEOUT_S)
    others = {worker: call for worker, call in calls.items() if call.code() != already_done}
    errors = _workers.errors_of(others)
    if errors:
        raise ConnectionError(" ".join(errors))
