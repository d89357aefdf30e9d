"""Finds the compiled C++ kernels, and registers them with XLA."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

import jax

from oarlock.embedding.kernels.common.loading import UnusableError, open_library

PATH = resources.files("oarlock.embedding.kernels") / "liboarlock_kernels.so"

_HANDLERS = (
    "oarlock_lookup",
    "oarlock_update",
    "oarlock_fill",
    "oarlock_dots",
    "oarlock_dots_gradient",
    "oarlock_find_keys",
    "oarlock_admit_keys",
    "oarlock_write_rows",
)
#: By the number of floats in a vector register.
_INSTRUCTION_SETS = {4: "128-bit vectors", 8: "AVX2", 16: "AVX-512"}


@dataclass(frozen=True)
class Library:
    """The outcome of loading the kernels."""

    #: The floats in a vector register of this CPU, or 0 if the kernels cannot be used.
    lanes: int
    #: The name of the instruction set, or why the kernels cannot be used.
    detail: str
    #: The functions of `ffi.cc` that prepare ids on the host, or None where NumPy has to. They run
    #: without the GIL.
    pack: Callable[..., bool] | None = None
    route: Callable[..., bool] | None = None

    @property
    def is_loaded(self) -> bool:
        return self.lanes > 0


@functools.cache
def load() -> Library:
    """Loads and registers the kernels, once. A failure is reported in the result, not raised."""
    if not PATH.is_file():
        return Library(
            0,
            "no C++ compiler was found when Oarlock was installed; "
            "install GCC or Clang and reinstall Oarlock",
        )
    try:
        library = open_library(PATH, "C++")
    except UnusableError as error:
        return Library(0, str(error))
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    lanes = library.oarlock_lanes()
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    return Library(
        lanes,
        _INSTRUCTION_SETS[lanes],
        pack=_host_function(library, "oarlock_pack", pointer, integer, *[pointer] * 3, integer),
        route=_host_function(library, "oarlock_route", pointer, *[integer] * 4, *[pointer] * 3),
    )


def _host_function(library: ctypes.CDLL, name: str, *arguments: type) -> Callable[..., bool]:
    function = library[name]
    function.argtypes = arguments
    function.restype = ctypes.c_bool
    return function
