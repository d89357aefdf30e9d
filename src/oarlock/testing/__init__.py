"""A pytest plugin that runs one test on every backend and dtype. See docs/testing.md."""

from oarlock.testing._backends import Backend

__all__ = ["Backend"]
