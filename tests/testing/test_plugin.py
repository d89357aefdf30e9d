"""The plugin as another project meets it: installed, and loaded by its entry point."""

import re
from importlib import metadata

import pytest

THIRD_PARTY = """
import jax, pytest
from oarlock.testing import Backend

def unplugged():
    raise RuntimeError("the card is unplugged")

acme = Backend(
    "acme", lambda: jax.devices("cpu")[-1:], dtypes=["float32", "int8"], marks=[pytest.mark.acme],
    options={"lanes": 4}, tolerances={"float32": (0.1, 0)},
)
absent = Backend("absent", unplugged)
"""

#: The other installed plugins would only slow each run down.
ONLY_OURS = [
    f"-pno:{entry.name}"
    for entry in metadata.entry_points(group="pytest11")
    if entry.name != "oarlock"
]


@pytest.fixture
def project(pytester, monkeypatch):
    """Runs a test file in a project that has two third-party backends, on a CPU alone."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    pytester.makeini("[pytest]\nmarkers = acme")
    pytester.makepyfile(acme_plugin=THIRD_PARTY)
    info = pytester.mkdir("acme-1.dist-info")
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[oarlock.backends]\nacme = acme_plugin:acme\nabsent = acme_plugin:absent\n"
    )

    def run(source, *options):
        pytester.makepyfile(test_it="import sys, pytest\n" + source)
        result = pytester.runpytest_subprocess("-v", "-rs", *ONLY_OURS, *options)
        outcomes = re.findall(
            r"test_it.py::(\S+) (PASSED|FAILED|SKIPPED|ERROR)", str(result.stdout)
        )
        result.tests = dict(outcomes)
        return result

    return run


def test_runs_once_per_backend_dtype_and_mode(project):
    result = project("""
import jax, jax.numpy as jnp

def test_devices(backend):
    assert len(backend.devices) == (8 if backend.name == "cpu_multi" else 1)
    assert jnp.ones(1).devices() == {backend.device}

@pytest.mark.backends("cpu", "acme", "gpu")
@pytest.mark.skip_backends("gpu")
@pytest.mark.dtypes(jnp.float64, "int8", "complex")
def test_dtypes(dtype):
    assert jnp.ones(1, dtype).dtype == dtype

@pytest.mark.backends("cpu")
@pytest.mark.execution("compiled", "eager")
def test_modes(backend, request):
    seen = []
    backend.run(seen.append, jnp.ones(1))
    assert isinstance(seen[0], jax.core.Tracer) == ("compiled" in request.node.name)

@pytest.mark.backends("cpu", "acme")
@pytest.mark.dtypes("float32", "bfloat16", "int8")
def test_tolerance(backend, dtype):
    backend.assert_close({"x": jnp.array([100], dtype)}, {"x": [101]})

@pytest.mark.backends("cpu")
def test_shape(backend):
    backend.assert_close(jnp.ones(2), 1)

def test_afterwards():
    assert jnp.ones(1).dtype == "float32"
""")
    passed = "devices[cpu] devices[cpu_multi] devices[acme] modes[cpu-compiled] modes[cpu-eager]"
    passed += " dtypes[cpu-float64] dtypes[cpu-int8] dtypes[cpu-complex64] dtypes[cpu-complex128]"
    passed += " dtypes[acme-int8] tolerance[cpu-bfloat16] tolerance[acme-float32] afterwards"
    failed = "tolerance[cpu-float32] tolerance[cpu-int8] tolerance[acme-int8] shape[cpu]"
    skipped = "devices[gpu] devices[tpu] devices[absent]"
    groups = {"PASSED": passed, "FAILED": failed, "SKIPPED": skipped}
    assert result.tests == {f"test_{n}": k for k, names in groups.items() for n in names.split()}
    result.stdout.fnmatch_lines_random(["*JAX finds no GPU*", "*the card is unplugged*"])


def test_selects_one_backends_suite(project):
    source = """
def test_a(backend, request):
    assert backend.options == {"lanes": 4} and request.node.get_closest_marker("acme")

def test_plain():
    pass
"""
    assert project(source, "--backend", "acme").tests == {"test_a[acme]": "PASSED"}
    for name, message in [("gpu", "*finds no GPU*"), ("gpuu", "*Unknown backend 'gpuu'*acme*")]:
        result = project(source, "--backend", name)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines([message])


def test_an_unknown_name_is_a_collection_error(project, pytester):
    marks = ["backends", "skip_backends", "dtypes"]
    for mark in marks:
        source = f"import pytest\n@pytest.mark.{mark}('quantum')\ndef test_a(dtype): pass"
        pytester.makepyfile(**{f"test_{mark}": source})
    result = project("")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.assert_outcomes(errors=len(marks))
    for mark in marks:
        result.stdout.fnmatch_lines([f"*unknown name 'quantum' in @pytest.mark.{mark}*"])


def test_leaves_a_projects_own_names_alone(project, pytester):
    pytester.makeconftest("""
import pytest

def pytest_addoption(parser):
    parser.addoption("--backend", choices=["sqlite"])

def pytest_generate_tests(metafunc):
    if "hooked" in metafunc.function.__name__:
        metafunc.parametrize("dtype", ["mine"])

@pytest.fixture
def backend(request):
    return request.config.getoption("backend")
""")
    source = """
def test_own(backend):
    assert backend == "sqlite"

@pytest.mark.parametrize("dtype", ["mine"])
def test_marked(dtype):
    assert dtype == "mine"

def test_hooked(dtype):
    assert dtype == "mine" and "jax" not in sys.modules
"""
    names = "test_own", "test_marked[mine]", "test_hooked[mine]"
    assert project(source, "--backend=sqlite").tests == dict.fromkeys(names, "PASSED")


def test_each_test_gets_a_fresh_run_folder_under_the_base(project, pytester):
    source = """
@pytest.mark.parametrize("name", ["a/b", "a-b"])
def test_write(run_folder, name):
    assert not any(run_folder.iterdir())
    (run_folder / "result").write_text(name)
"""
    for _ in range(2):
        project(source, "--run-folder-base=kept").assert_outcomes(passed=2)
    assert len(list(pytester.path.glob("kept/test_write-*/result"))) == 4
    project(source).assert_outcomes(passed=2)
