"""The client's side of continuous profiling."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from oarlock._base import remote
from oarlock.profiler import _client, rpc, sessions
from oarlock.profiler._wire import messages


def start_continuous(addresses: str | Sequence[str]) -> None:
    """Have running jobs keep their recent past for `snapshot`. One that does already goes on.

    Args:
        addresses: The HOST:PORT of each worker.
    """
    request = _client.request_for("continuous", rpc.DEFAULT_DURATION_S, python=False)
    _tell(addresses, rpc.START, request, grpc.StatusCode.ALREADY_EXISTS)


def stop_continuous(addresses: str | Sequence[str]) -> None:
    """End what `start_continuous` began, if anything. What no snapshot has fetched is dropped."""
    _tell(addresses, rpc.STOP, messages.Empty(), grpc.StatusCode.NOT_FOUND)


def snapshot(addresses: str | Sequence[str], folder: remote.Location) -> list[str]:
    """Fetch what has run since `start_continuous` or the last snapshot. Recording goes on.

    If only some workers give any data, it warns.

    Args:
        addresses: The HOST:PORT of each worker.
        folder: The captures go under its plugins/profile/, where TensorBoard looks.

    Returns:
        The folders of one or two captures, for `read`, with the latest last. A job begins a new
        one at least every 30 seconds, and keeps the one before.
    """
    return snapshot_to(addresses, folder, lambda text: warnings.warn(text, stacklevel=5))


def snapshot_to(
    addresses: str | Sequence[str], folder: remote.Location, warn: Callable[[str], None]
) -> list[str]:
    workers = _client.workers_of(addresses)
    with _client.connected(workers, needs_all=False) as channels:
        # A job gives its data out once, so the folder must be there first.
        sessions.prepare(folder)
        calls = _client.call_all(channels, rpc.SNAPSHOT, messages.Empty(), _client.GRACE_S)
        earlier, latest = (_client.outcome_of(calls, name) for name in (rpc.EARLIER, rpc.LATEST))
    if not (earlier.data or latest.data):
        if latest.errors:
            raise ConnectionError(" ".join(latest.errors.values()))
        raise ValueError(
            f"No operation has run on {', '.join(workers)} since the start or the last snapshot, "
            "so nothing is written."
        )
    paths = _client.save(folder, *filter(None, (earlier.data, latest.data)))
    for worker in earlier.data.keys() - latest.data.keys():
        latest.errors.setdefault(worker, f"Nothing has run on {worker} since {paths[0]}.")
    latest.warn_of_absent(workers, warn)
    return paths


def _tell(addresses: str | Sequence[str], method: str, request: Any, if_done: Any) -> None:
    """`if_done` is the status of a worker that had nothing to do."""
    with _client.connected(_client.workers_of(addresses), method == rpc.START) as channels:
        calls = _client.call_all(channels, method, request, _client.GRACE_S)
        errors = [_client.error_of(w, call) for w, call in calls.items() if call.code() != if_done]
    if any(errors):
        raise ConnectionError(" ".join(filter(None, errors)))
