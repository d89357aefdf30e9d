"""A pytest plugin that runs one test on every backend and dtype.

Installing Oarlock registers it, and gives any project the fixtures `backend`, `dtype` and
`run_folder`. docs/guides/testing.md describes them, with the marks and the command-line options.
Import this package only to define a `Backend` of your own.
"""

from oarlock.testing._backends import Backend

__all__ = ["Backend"]
