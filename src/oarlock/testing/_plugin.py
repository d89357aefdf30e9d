"""The hooks and fixtures. A test that asks for none of the fixtures is left alone."""

import contextlib
import re
import tempfile
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from oarlock._base.checks import suggest
from oarlock.testing._backends import (
    DTYPE_GROUPS,
    VIRTUAL_CPU,
    WIDE_DTYPES,
    Backend,
    known_backends,
    request_virtual_devices,
)

_BACKENDS = pytest.StashKey[dict[str, Backend]]()
_MARKS = (
    "backends(*names): run on these backends only.",
    "skip_backends(*names): do not run on these backends.",
    "dtypes(*names): run with these dtypes only; also 'floating', 'integer' or 'complex'.",
    "execution(*modes): run 'compiled', 'eager', or once each way.",
)


class _Case(NamedTuple):
    backend: Backend
    dtype: str | None
    mode: str | None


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
    yield
    # Added last, and only if free: a project with a --backend of its own must keep working.
    with contextlib.suppress(pytest.UsageError):
        if parser.parse_known_and_unknown_args(["--backend=cpu"])[1]:
            parser.getgroup("oarlock").addoption(
                "--backend", metavar="NAME", dest="oarlock_backend", help="Short for the above."
            )


def pytest_configure(config: pytest.Config) -> None:
    for line in _MARKS:
        config.addinivalue_line("markers", line)


def pytest_sessionstart(session: pytest.Session) -> None:
    if (name := session.config.getoption("oarlock_backend")) is None:
        return
    known = _known(session.config)
    if name not in known:
        raise pytest.UsageError(f"Unknown backend {name!r}. The backends are {', '.join(known)}.")
    if name == VIRTUAL_CPU:
        request_virtual_devices()
    if (problem := _problem(known[name])) is not None:
        raise pytest.UsageError(problem)


# Last, to see which names the project's own hooks have parametrised.
@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_oarlock_case" not in metafunc.fixturenames:
        return
    taken = {name for call in metafunc._calls for name in call.params}
    asked = {n for n in ("backend", "dtype") if f"_oarlock_{n}" in metafunc.fixturenames} - taken
    if not asked:
        return
    node, known = metafunc.definition, _known(metafunc.config)
    enabled = _marked(node, "backends", known) or known
    disabled = _marked(node, "skip_backends", known, inherit=True)
    dtypes = {*DTYPE_GROUPS, *(name for backend in known.values() for name in backend.dtypes)}
    narrowed = {n for m in _marked(node, "dtypes", dtypes) for n in DTYPE_GROUPS.get(m, [m])}
    modes: list[Any] = _marked(node, "execution", ("compiled", "eager")) or [None]

    cases = []
    for backend in (known[name] for name in enabled if name not in disabled):
        if backend.name == VIRTUAL_CPU:
            request_virtual_devices()
        supported = [name for name in backend.dtypes if not narrowed or name in narrowed]
        for dtype in supported if "dtype" in asked else [None]:
            for mode in modes:
                label = "-".join(filter(None, (backend.name, dtype, mode)))
                case = _Case(backend, dtype, mode)
                cases.append(pytest.param(case, id=label, marks=backend.marks))
    metafunc.parametrize("_oarlock_case", cases, indirect=True)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (name := config.getoption("oarlock_backend")) is None:
        return

    def is_selected(item: pytest.Item) -> bool:
        case = item.callspec.params.get("_oarlock_case") if hasattr(item, "callspec") else None
        return isinstance(case, _Case) and case.backend.name == name

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture
def _oarlock_case(request: pytest.FixtureRequest) -> Iterator[_Case]:
    import jax

    if not hasattr(request, "param"):
        pytest.fail("Name `backend` or `dtype` as an argument: they parametrise the test.", False)
    case: _Case = request.param
    if (problem := _problem(case.backend)) is not None:
        pytest.skip(problem)
    with contextlib.ExitStack() as scope:
        scope.enter_context(jax.default_device(case.backend.device))
        if case.dtype in WIDE_DTYPES:
            scope.enter_context(jax.enable_x64(True))
        if case.mode is not None:
            scope.enter_context(jax.disable_jit(case.mode == "eager"))
        yield case


# A project may have its own `backend` or `dtype`. These two are requested only through ours, so
# their presence tells pytest_generate_tests which ones a test really uses.
@pytest.fixture
def _oarlock_backend(_oarlock_case: _Case) -> Backend:
    return _oarlock_case.backend


@pytest.fixture
def _oarlock_dtype(_oarlock_case: _Case) -> Any:
    import jax.numpy as jnp

    return jnp.dtype(_oarlock_case.dtype)


@pytest.fixture
def backend(_oarlock_backend: Backend) -> Backend:
    """Runs the test once on each backend, with that backend's first device as the default."""
    return _oarlock_backend


@pytest.fixture
def dtype(_oarlock_dtype: Any) -> Any:
    """Runs the test once for each backend and each NumPy dtype that it supports."""
    return _oarlock_dtype


@pytest.fixture
def run_folder(request: pytest.FixtureRequest) -> Path:
    """A new, empty folder: under --run-folder-base, or else temporary."""
    base = request.config.getoption("run_folder_base")
    if base is None:
        parent = request.getfixturevalue("tmp_path")
    else:
        parent = request.config.invocation_params.dir / base
        parent.mkdir(parents=True, exist_ok=True)
    prefix = re.sub(r"\W+", "-", request.node.name, flags=re.ASCII)[:100].rstrip("-") + "-"
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))


def _known(config: pytest.Config) -> dict[str, Backend]:
    if _BACKENDS not in config.stash:
        config.stash[_BACKENDS] = known_backends()
    return config.stash[_BACKENDS]


def _problem(backend: Backend) -> str | None:
    try:
        backend.devices  # noqa: B018
    except RuntimeError as error:
        return f"Backend {backend.name!r} is not available: {error}."
    return None


def _marked(
    node: pytest.Item, mark: str, known: Collection[str], inherit: bool = False
) -> list[str]:
    """The names in the closest such mark, or with `inherit` in the class's and module's too."""
    marks = list(node.iter_markers(mark))[: None if inherit else 1]
    names = []
    for value in (value for found in marks for value in found.args):
        # Dtypes may be given as np.float32 or np.dtype("float32").
        name = getattr(value, "__name__", str(value))
        if name not in known:
            pytest.fail(
                f"{node.nodeid}: unknown name {name!r} in @pytest.mark.{mark}. "
                + suggest(name, sorted(known)),
                pytrace=False,
            )
        names.append(name)
    return list(dict.fromkeys(names))
