"""The plugin's hooks and fixtures. This module is the `pytest11` entry point.

A test that takes `backend` or `dtype` is parametrised through one hidden fixture, `_oarlock_case`,
which sets JAX up for that case. The plugin is loaded in every project that has Oarlock installed.
So it must leave alone any test that takes none of its fixtures, give way to a project's own
fixtures and options of the same names, and import JAX only for a test that needs it.
"""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from oarlock._compat.pytest_internals import parametrised_names
from oarlock.testing._backends import (
    VIRTUAL_CPU,
    X64_DTYPES,
    Backend,
    known_backends,
    request_virtual_devices,
)
from oarlock.testing._cases import MARKS, Case, cases_of

if TYPE_CHECKING:
    import numpy as np

_BACKENDS = pytest.StashKey[dict[str, Backend]]()
#: A run folder is named after its test, within the file system's limit.
_MAX_FOLDER_PREFIX = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("oarlock")
    group.addoption(
        "--oarlock-backend",
        metavar="NAME",
        help="Run this backend's tests only, and fail if its hardware is missing.",
    )
    group.addoption(
        "--run-folder-base",
        metavar="FOLDER",
        help="Make each test's run_folder in this folder, and keep it.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, None, None]:
    """Adds the short option `--backend` after the project's own options, if that name is free."""
    yield
    # A project's own --backend may refuse this value, which also shows that the name is taken.
    with contextlib.suppress(pytest.UsageError):
        _, unknown = parser.parse_known_and_unknown_args(["--backend=cpu"])
        if unknown:
            parser.getgroup("oarlock").addoption(
                "--backend", metavar="NAME", dest="oarlock_backend", help="Short for the above."
            )


def pytest_configure(config: pytest.Config) -> None:
    for line in MARKS:
        config.addinivalue_line("markers", line)


def pytest_sessionstart(session: pytest.Session) -> None:
    """Refuses a `--backend` that is unknown or has no hardware, rather than skip all its tests."""
    name = session.config.getoption("oarlock_backend")
    if name is None:
        return
    known = _backends(session.config)
    if name not in known:
        raise pytest.UsageError(f"Unknown backend {name!r}. The backends are {', '.join(known)}.")
    if name == VIRTUAL_CPU:
        request_virtual_devices()
    problem = _why_unavailable(known[name])
    if problem is not None:
        raise pytest.UsageError(problem)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrises a test by its cases. It runs last, to see what other hooks have parametrised."""
    if "_oarlock_case" not in metafunc.fixturenames:
        return
    fixtures = {
        name for name in ("backend", "dtype") if f"_oarlock_{name}" in metafunc.fixturenames
    }
    fixtures -= parametrised_names(metafunc)
    if not fixtures:
        return
    cases = cases_of(metafunc.definition, _backends(metafunc.config), "dtype" in fixtures)
    if any(case.backend.name == VIRTUAL_CPU for case in cases):
        # This must happen before any test starts JAX.
        request_virtual_devices()
    params = [pytest.param(case, id=case.label, marks=case.backend.marks) for case in cases]
    metafunc.parametrize("_oarlock_case", params, indirect=True)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """With `--backend`, deselects every test that is not a case of that backend."""
    name = config.getoption("oarlock_backend")
    if name is None:
        return

    def is_selected(item: pytest.Item) -> bool:
        case = item.callspec.params.get("_oarlock_case") if hasattr(item, "callspec") else None
        return isinstance(case, Case) and case.backend.name == name

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture
def backend(_oarlock_backend: Backend) -> Backend:
    """Runs the test once on each backend, with that backend's first device as the default."""
    return _oarlock_backend


@pytest.fixture
def dtype(_oarlock_dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Runs the test once for each backend and each NumPy dtype that it supports."""
    return _oarlock_dtype


@pytest.fixture
def run_folder(request: pytest.FixtureRequest) -> Path:
    """A new, empty folder. It is temporary, unless `--run-folder-base` says where to keep it."""
    base = request.config.getoption("run_folder_base")
    if base is None:
        parent = request.getfixturevalue("tmp_path")
    else:
        parent = request.config.invocation_params.dir / base
        parent.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"\W+", "-", request.node.name, flags=re.ASCII)
    prefix = name[:_MAX_FOLDER_PREFIX].rstrip("-") + "-"
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))


# A project may have its own `backend` or `dtype` fixture. The next two are requested only through
# ours, so their presence tells `pytest_generate_tests` which of ours a test really uses.
@pytest.fixture
def _oarlock_backend(_oarlock_case: Case) -> Backend:
    return _oarlock_case.backend


@pytest.fixture
def _oarlock_dtype(_oarlock_case: Case) -> np.dtype[np.generic]:
    import jax.numpy as jnp

    return jnp.dtype(_oarlock_case.dtype)


@pytest.fixture
def _oarlock_case(request: pytest.FixtureRequest) -> Iterator[Case]:
    """Sets JAX's default device, 64-bit mode and jit for the test's case, or skips the test."""
    import jax

    if not hasattr(request, "param"):
        message = "Name `backend` or `dtype` as an argument: they parametrise the test."
        pytest.fail(message, pytrace=False)
    case: Case = request.param
    problem = _why_unavailable(case.backend)
    if problem is not None:
        pytest.skip(problem)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(case.backend.device))
        if case.dtype in X64_DTYPES:
            stack.enter_context(jax.enable_x64(True))
        if case.mode is not None:
            stack.enter_context(jax.disable_jit(case.mode == "eager"))
        yield case


def _backends(config: pytest.Config) -> dict[str, Backend]:
    """Returns the known backends. Their entry points are loaded when first needed."""
    if _BACKENDS not in config.stash:
        config.stash[_BACKENDS] = known_backends()
    return config.stash[_BACKENDS]


def _why_unavailable(backend: Backend) -> str | None:
    try:
        _ = backend.devices
    except RuntimeError as error:
        return f"Backend {backend.name!r} is not available: {error}."
    return None
