import atexit
import dataclasses
import gc
import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from oarlock.cli import main
from oarlock.embedding.kernels.cpu import library as _library
from oarlock.testing._backends import request_virtual_devices
from tests.embedding.kernels.cuda import emulator

pytest_plugins = [
    "pytester",
    "tests.compiling",
    "tests.lowering",
    "tests.selection",
    "tests.embedding.kernels.cuda.plugin",
]

# For the calibration and compiled programs. Workers and subprocesses inherit the folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="oarlock-tests-")
    atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
gc.set_threshold(100_000)
request_virtual_devices()
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # Each example compiles programs, so shrinking a failure would take minutes.
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# `make sanitize` swaps in a library built with the sanitizers.
if path := os.environ.get("OARLOCK_TEST_LIBRARY"):
    _library.PATH = Path(path).absolute()


@pytest.fixture(params=["native", "xla", "cuda", "cuda-reversed"])
def kernels(request, backend, monkeypatch):
    """Each kernel back end that the device has. A CPU emulates CUDA, in both thread orders."""
    name, _, order = request.param.partition("-")
    platform = backend.device.platform
    if name == "cuda" and platform == "cpu":
        emulator.install(monkeypatch, is_reversed=order == "reversed")
    elif request.param not in ("xla", {"cpu": "native", "gpu": "cuda"}.get(platform)):
        pytest.skip(f"a {platform.upper()} has no such kernels")
    return name


@pytest.fixture
def use_library(monkeypatch):
    """Changes what the loader reports, such as the instruction set."""
    real = _library.load()

    def use(**changes):
        monkeypatch.setattr(_library, "load", lambda: dataclasses.replace(real, **changes))

    return use


@pytest.fixture
def oarlock(capsys):
    """Runs the command in this process, and gives its output."""

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return call


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("OARLOCK_TEST_DATA")):
        pytest.skip("OARLOCK_TEST_DATA does not name the folder with flights.train.csv.gz")
    return Path(folder)
