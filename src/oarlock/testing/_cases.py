"""Reads a test's marks, and lists the combinations of backend, dtype and mode that it runs in."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pytest

from oarlock._base.checks import suggest
from oarlock.testing._backends import DTYPE_GROUPS, Backend

#: The marks, as `pytest --markers` shows them.
MARKS = (
    "backends(*names): run on these backends only.",
    "skip_backends(*names): do not run on these backends.",
    "dtypes(*names): run with these dtypes only; also 'floating', 'integer' or 'complex'.",
    "execution(*modes): run 'compiled', 'eager', or once each way.",
)


class Case(NamedTuple):
    """One run of a test."""

    backend: Backend
    #: None for a test that does not take the `dtype` fixture.
    dtype: str | None
    #: "compiled" or "eager", or None for a test without an `execution` mark.
    mode: str | None

    @property
    def label(self) -> str:
        """The case's part of the test's id, such as "cpu-float32"."""
        return "-".join(part for part in (self.backend.name, self.dtype, self.mode) if part)


def cases_of(test: pytest.Item, backends: Mapping[str, Backend], takes_dtype: bool) -> list[Case]:
    """Returns the cases that a test's marks allow. An unknown name in a mark fails the collection.

    Args:
        test: The test's definition.
        backends: All known backends, by name.
        takes_dtype: Whether it runs once for each dtype, and not just once for each backend.
    """
    enabled = _marked_names(test, "backends", backends) or list(backends)
    disabled = _marked_names(test, "skip_backends", backends, inherit=True)
    allowed_dtypes = _allowed_dtypes(test, backends)
    modes: Sequence[str | None] = _marked_names(test, "execution", ("compiled", "eager"))
    if not modes:
        modes = [None]

    cases = []
    for name in enabled:
        if name in disabled:
            continue
        backend = backends[name]
        dtypes: Sequence[str | None] = [None]
        if takes_dtype:
            dtypes = [dtype for dtype in backend.dtypes if dtype in allowed_dtypes]
        cases += [Case(backend, dtype, mode) for dtype in dtypes for mode in modes]
    return cases


def _allowed_dtypes(test: pytest.Item, backends: Mapping[str, Backend]) -> set[str]:
    """Returns the dtypes that the `dtypes` mark names, with groups expanded, or else all."""
    supported = {dtype for backend in backends.values() for dtype in backend.dtypes}
    names = _marked_names(test, "dtypes", {*DTYPE_GROUPS, *supported})
    if not names:
        return supported
    return {dtype for name in names for dtype in DTYPE_GROUPS.get(name, [name])}


def _marked_names(
    test: pytest.Item, mark_name: str, known: Collection[str], inherit: bool = False
) -> list[str]:
    """Returns the names in the closest such mark, or with `inherit` in the class's and module's."""
    marks = list(test.iter_markers(mark_name))
    names = []
    for mark in marks if inherit else marks[:1]:
        for argument in mark.args:
            # A dtype may be given as np.float32 or as np.dtype("float32").
            name = getattr(argument, "__name__", str(argument))
            if name not in known:
                pytest.fail(
                    f"{test.nodeid}: unknown name {name!r} in @pytest.mark.{mark_name}. "
                    + suggest(name, sorted(known)),
                    pytrace=False,
                )
            if name not in names:
                names.append(name)
    return names
