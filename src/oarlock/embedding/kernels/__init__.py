"""The kernels that look up and update the rows of a stack of tables on one device.

A back end is a folder with a class that follows `base.TableKernels`, and an entry in `_registry`:

- `xla` has plain XLA operations, which run anywhere and are the reference for the others.
- `cpu` has C++ kernels.
- `cuda` has kernels for NVIDIA GPUs. `common` has what it shares with `cpu`.

The engines call `lookup`, `update` and `fill`, which leave the choice of a back end until the
program is lowered. The other functions here have only an XLA form.
"""

from oarlock.embedding.kernels._dispatch import fill, lookup, update
from oarlock.embedding.kernels._registry import describe, has_native_update, select
from oarlock.embedding.kernels.base import (
    Context,
    Entries,
    Levels,
    Segment,
    StackConfig,
    Storage,
    TableKernels,
)
from oarlock.embedding.kernels.xla import (
    current_weights,
    gather_rows,
    squared_gradient_norm,
    touched_rows,
)

__all__ = [
    "Context",
    "Entries",
    "Levels",
    "Segment",
    "StackConfig",
    "Storage",
    "TableKernels",
    "current_weights",
    "describe",
    "fill",
    "gather_rows",
    "has_native_update",
    "lookup",
    "select",
    "squared_gradient_norm",
    "touched_rows",
    "update",
]
