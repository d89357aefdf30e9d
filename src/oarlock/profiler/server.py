"""The old path of `capturing.server`. Delete it once the trainer's hook imports that."""

from oarlock.profiler.capturing.server import start_server

__all__ = ["start_server"]
