"""The old path of `capturing.recording`. Delete it once the trainer's hook imports that."""

from oarlock.profiler.capturing.recording import BusyError, Recording, save

__all__ = ["BusyError", "Recording", "save"]
