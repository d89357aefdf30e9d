"""The old path of `formats.xplane`. Delete it once the trainer's hook imports that."""

from oarlock.profiler.formats.xplane import has_operations

__all__ = ["has_operations"]
