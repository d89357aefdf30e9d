from ._diff import diff
from ._profile import Profile, read
from .capturing.client import capture
from .capturing.recording import record
from .capturing.server import start_server
from .capturing.snapshots import snapshot, start_continuous, stop_continuous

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
