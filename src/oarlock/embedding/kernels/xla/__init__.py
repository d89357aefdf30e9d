"""The back end in plain XLA operations.

It runs on GPUs and TPUs, in exports, under `vmap`, and for optimizers that users define. It is also
what the cost model and the tracer read in place of a kernel that they cannot look into.
"""

from oarlock.embedding.kernels.xla._backend import XlaKernels
from oarlock.embedding.kernels.xla._entries import squared_gradient_norm, touched_rows
from oarlock.embedding.kernels.xla._keys import admit_keys, distinct_keys, find_keys
from oarlock.embedding.kernels.xla._rows import current_weights, gather_rows, write_rows
from oarlock.embedding.kernels.xla._update import written_rows

__all__ = [
    "XlaKernels",
    "admit_keys",
    "current_weights",
    "distinct_keys",
    "find_keys",
    "gather_rows",
    "squared_gradient_norm",
    "touched_rows",
    "write_rows",
    "written_rows",
]
