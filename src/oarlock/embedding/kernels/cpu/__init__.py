"""The back end for CPUs: C++ kernels, which XLA calls through its foreign function interface.

The C++ sources in this folder are compiled when Oarlock is installed, and `library` loads the
result. `ffi.cc` has the entry points.
"""

from oarlock.embedding.kernels.cpu._backend import CpuKernels
from oarlock.embedding.kernels.cpu._dots import pairwise_dots, pairwise_dots_gradient
from oarlock.embedding.kernels.cpu._keys import admit_keys, find_keys, write_rows

__all__ = [
    "CpuKernels",
    "admit_keys",
    "find_keys",
    "pairwise_dots",
    "pairwise_dots_gradient",
    "write_rows",
]
