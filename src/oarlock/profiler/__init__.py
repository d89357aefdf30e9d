"""Captures profiles of running jobs, and says where the time went."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.profiler._client import capture
    from oarlock.profiler._diff import diff
    from oarlock.profiler._profile import Profile, read
    from oarlock.profiler._snapshots import snapshot, start_continuous, stop_continuous
    from oarlock.profiler.recording import record
    from oarlock.profiler.server import start_server

__all__ = [
    "Profile",
    "capture",
    "diff",
    "read",
    "record",
    "snapshot",
    "start_continuous",
    "start_server",
    "stop_continuous",
]

_MODULES = {
    "Profile": "_profile",
    "capture": "_client",
    "diff": "_diff",
    "read": "_profile",
    "record": "recording",
    "snapshot": "_snapshots",
    "start_continuous": "_snapshots",
    "start_server": "server",
    "stop_continuous": "_snapshots",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that reading needs no JAX, and recording no gRPC.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
