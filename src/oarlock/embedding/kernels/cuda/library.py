"""Finds the compiled CUDA kernels, checks that they can run here, and registers them with XLA."""

import ctypes
from importlib import resources
from importlib.resources.abc import Traversable

import jax

from oarlock.embedding.kernels.common.loading import UnusableError, open_library

PATH = resources.files("oarlock.embedding.kernels") / "liboarlock_cuda.so"
#: In place of the library, the build leaves this file, which says why there is none.
REASON_PATH = resources.files("oarlock.embedding.kernels") / "no_cuda.txt"

_HANDLERS = ("oarlock_cuda_lookup", "oarlock_cuda_keys", "oarlock_cuda_update")
#: That of the oldest cards that `nvcc.options` builds for.
_LEAST_COMPUTE_CAPABILITY = 8.0


class Library:
    """The compiled kernels. Opening them needs neither a driver nor a card.

    Raises:
        UnusableError: If they were not built, or do not load.
    """

    def __init__(self, path: Traversable) -> None:
        if not path.is_file():
            raise UnusableError(_why_not_built())
        self._library = open_library(path, "CUDA")
        self._library.oarlock_driver_error.restype = ctypes.c_char_p
        self._library.oarlock_workspace_bytes.restype = ctypes.c_int64
        self._library.oarlock_workspace_bytes.argtypes = [ctypes.c_int64] * 3

    @property
    def cuda_version(self) -> str:
        """The release of CUDA that built it, whose runtime it contains."""
        return _version_text(self._library.oarlock_runtime_version())

    def check_driver(self) -> None:
        """Raises an `UnusableError` unless its CUDA runtime finds a card."""
        error = self._library.oarlock_driver_error()
        if error is None:
            return
        driver = self._library.oarlock_driver_version()
        if driver == 0:
            raise UnusableError("this machine has no NVIDIA driver")
        # A driver runs what any release with its major version has built.
        if driver // 1000 < self._library.oarlock_runtime_version() // 1000:
            raise UnusableError(
                f"the kernels were built with CUDA {self.cuda_version}, but the driver is for "
                f"{_version_text(driver)}; update it, or reinstall Oarlock with an older nvcc"
            )
        raise UnusableError(f"CUDA finds no card to use ({error.decode()})")

    def register(self, platform: str) -> None:
        """Lets programs for one of XLA's platforms call the kernels."""
        for name in _HANDLERS:
            handler = jax.ffi.pycapsule(self._library[name])
            jax.ffi.register_ffi_target(name, handler, platform=platform)

    def workspace_bytes(self, entries: int, dim: int, idle_rows: int) -> int:
        """The scratch memory of an update. `idle_rows` is the stack's rows, or 0 if it is lazy."""
        return self._library.oarlock_workspace_bytes(entries, dim, idle_rows)


def load() -> Library:
    """Opens the kernels and registers them for the GPUs, which starts JAX's backends.

    Raises:
        UnusableError: If they cannot run here.
    """
    library = Library(PATH)
    library.check_driver()
    _check_devices()
    library.register("CUDA")
    return library


def _check_devices() -> None:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise UnusableError(
            "JAX finds no NVIDIA GPU; install JAX for CUDA, and check JAX_PLATFORMS"
        ) from None
    for device in devices:
        if float(device.compute_capability) < _LEAST_COMPUTE_CAPABILITY:
            raise UnusableError(
                f"the kernels need compute capability {_LEAST_COMPUTE_CAPABILITY}, but the "
                f"{device.device_kind} has {device.compute_capability}"
            )


def _why_not_built() -> str:
    reason = REASON_PATH.read_text().strip() if REASON_PATH.is_file() else "they were not built"
    return (
        f"Oarlock was installed without its CUDA kernels, because {reason}; "
        "reinstall it with the nvcc of CUDA 12 or later on the path"
    )


def _version_text(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
