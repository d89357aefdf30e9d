"""Building and loading the CUDA library, and what users are told when it cannot run."""

import shutil
import subprocess
import types

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding import kernels
from oarlock.embedding.kernels import _registry
from oarlock.embedding.kernels.common.loading import UnusableError
from oarlock.embedding.kernels.cuda import CudaKernels, library
from tests.embedding.kernels.cuda import emulator

FEATURE = ol.Feature(ol.Table("t", 3, 4, ol.optim.SGD(1.0)))


@pytest.fixture
def fresh(monkeypatch):
    """A CUDA back end that has not loaded its library yet."""
    others = [backend for backend in _registry.BACKENDS if backend.name != "cuda"]
    monkeypatch.setattr(_registry, "BACKENDS", [CudaKernels(), *others])


@pytest.fixture
def with_card(fresh, monkeypatch):
    """Lets the emulator's library pass for the real one, on a card of the given capability."""

    def pretend(capability):
        card = types.SimpleNamespace(compute_capability=capability, device_kind="card")
        real = jax.local_devices

        def local_devices(*args, backend=None, **kwargs):
            return [card] if backend == "cuda" else real(*args, backend=backend, **kwargs)

        monkeypatch.setattr(jax, "local_devices", local_devices)
        monkeypatch.setattr(library, "PATH", emulator.build())
        monkeypatch.setattr(library.Library, "register", lambda self, platform: None)

    return pretend


def lowered_step(choice, platform):
    embedding = ol.Embedding(FEATURE, kernels=choice)
    state, ids = jax.eval_shape(embedding.init, jax.random.key(0)), embedding.prepare(np.array([1]))
    step = jax.jit(lambda state, ids: embedding.update(state, ids, embedding.lookup(state, ids)))
    return step.trace(state, ids).lower(lowering_platforms=(platform,)).as_text()


def test_they_are_chosen_only_by_name_and_only_for_a_gpu(with_card):
    with_card("9.0")
    text = lowered_step("cuda", "cuda")
    assert [text.count(f"@oarlock_cuda_{name}") for name in ("lookup", "keys", "update")] == [1] * 3
    assert "stablehlo.scatter" not in text
    assert "@oarlock_" not in lowered_step("cuda", "cpu") + lowered_step("auto", "cuda")
    name, reason = kernels.describe("gpu")
    assert name == "xla"
    assert 'kernels="cuda"' in reason


def test_an_old_card_is_refused(with_card):
    with_card("7.5")
    with pytest.raises(ValueError, match=r"need compute capability 8\.0, but the card has 7\.5"):
        ol.Embedding(FEATURE, kernels="cuda")


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        (0, "no NVIDIA driver"),
        (12080, r"built with CUDA 13\.0, but the driver is for 12\.8"),
        (13010, r"finds no card to use \(its error\)"),
    ],
)
def test_a_driver_that_fails_is_explained(driver, reason):
    opened = library.Library(emulator.build())
    opened._library = types.SimpleNamespace(
        oarlock_driver_error=lambda: b"its error",
        oarlock_driver_version=lambda: driver,
        oarlock_runtime_version=lambda: 13000,
    )
    with pytest.raises(UnusableError, match=reason):
        opened.check_driver()


def test_what_the_install_built_loads_with_or_without_a_card(fresh):
    is_available, detail = CudaKernels().availability()
    # An install survives an nvcc that fails, so nothing else would show that the sources broke it.
    assert not library.REASON_PATH.is_file() or "failed" not in library.REASON_PATH.read_text()
    if library.PATH.is_file():
        assert library.Library(library.PATH).workspace_bytes(32, 128, 7) == 32 * 16 + 7
    if not is_available:
        assert kernels.describe("gpu") == ("xla", detail)
        with pytest.raises(ValueError, match='kernels="cuda" is unavailable'):
            ol.Embedding(FEATURE, kernels="cuda")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "nvcc was not found"),
        ("echo 'Cuda compilation tools, release 11.4, V11.4.48'", r"CUDA 11\.4, which is too old"),
        ("echo 'x.h: error: unsupported GNU version' >&2; exit 1", r"failed \(.*GNU version\)"),
        ("exit 3", r"failed \(status 3\)"),
    ],
)
def test_an_nvcc_that_fails_leaves_its_reason(fresh, monkeypatch, tmp_path, script, reason):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    (tmp_path / "liboarlock_cuda.so").write_text("of an earlier build")
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    command = ["cmake", f"-DNVCC={nvcc if script else ''}", "-P", emulator.SOURCES / "build.cmake"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(library, "PATH", tmp_path / "liboarlock_cuda.so")
    monkeypatch.setattr(library, "REASON_PATH", tmp_path / "no_cuda.txt")
    with pytest.raises(ValueError, match=f"without its CUDA kernels, because .*{reason}"):
        ol.Embedding(FEATURE, kernels="cuda")
