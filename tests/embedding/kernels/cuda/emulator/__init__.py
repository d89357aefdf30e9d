"""The CUDA back end on a CPU: the same sources, built by the C++ compiler against an emulator.

It shows wrong arithmetic, indices and barriers. It says nothing of speed, of a card's memory
ordering, or of CUDA graphs.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import jax
import jaxlib.version

from oarlock.embedding.kernels import _registry, cuda
from oarlock.embedding.kernels.cuda import library

HERE = Path(__file__).parent
SOURCES = Path(cuda.__file__).parent
BUILD = HERE.parents[4] / "build" / "emulator"
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-strict-aliasing"),
    *("-Wall", "-Wextra", "-Wno-unknown-pragmas"),
    f'-DOARLOCK_JAXLIB="{jaxlib.version.__version__}"',
]
# As under `make sanitize`. UBSan also finds a vector load that is not aligned.
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    FLAGS += [
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
        "-g1",
    ]


def build():
    """Returns the path of the library, which is compiled once for each state of its sources."""
    folders = HERE, SOURCES, SOURCES.parent / "common"
    sources = sorted(path for folder in folders for path in folder.glob("*.[ch]*"))
    digest = hashlib.sha256(repr([FLAGS, *map(Path.read_bytes, sources)]).encode()).hexdigest()
    path = BUILD / f"{digest[:16]}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            includes = ["-I", HERE, "-I", SOURCES, "-isystem", jax.ffi.include_dir()]
            unfinished = path.with_suffix(".part")
            command = [os.getenv("CXX", "c++"), *FLAGS, *includes, HERE / "emulator.cc"]
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(path)
    return path


class EmulatedKernels(cuda.CudaKernels):
    """What `kernels="cuda"` means on a CPU, while it stands in the registry."""

    platform = "cpu"

    def __init__(self):
        path = build()
        self._library = library.Library(path)
        self._library.register("cpu")
        self._controls = ctypes.CDLL(str(path))

    @property
    def launches(self):
        """How many kernels have been launched so far."""
        return self._controls.emulator_launches()

    def configure(self, *, is_reversed=False, skips_syncwarp=False):
        """Sets the order of threads and blocks, and whether the kernels lose their `__syncwarp`."""
        self._controls.emulator_configure(is_reversed, skips_syncwarp)


@functools.cache
def _kernels():
    return EmulatedKernels()


def install(monkeypatch, **settings):
    """Puts the emulator in the place of the CUDA back end, and returns it."""
    emulated = _kernels()
    emulated.configure(**settings)
    others = [backend for backend in _registry.BACKENDS if backend.name != emulated.name]
    monkeypatch.setattr(_registry, "BACKENDS", [emulated, *others])
    return emulated
