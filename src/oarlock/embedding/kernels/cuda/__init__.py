"""The back end for NVIDIA GPUs: CUDA kernels, which XLA calls through its FFI.

The sources in this folder are compiled when Oarlock is installed, if nvcc is found, and `library`
loads the result. `ffi.cc` has the entry points, and `lookup.cu` and `update.cu` the kernels.
"""

from oarlock.embedding.kernels.cuda._backend import CudaKernels

__all__ = ["CudaKernels"]
