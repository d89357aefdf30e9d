"""The kernels that look up and update the rows of a stack of tables on one device.

A back end is a folder with a class that follows `base.TableKernels`, and an entry in `_registry`:

- `xla` has plain XLA operations, which run anywhere and are the reference for the others.
- `cpu` has C++ kernels.
- `cuda` has kernels for NVIDIA GPUs. `common` has what it shares with `cpu`.

The engines call `lookup`, `update` and `fill`, which leave the choice of a back end until the
program is lowered. So do `find_keys`, `admit_keys` and `write_rows`, for keyed tables, which have a
C++ form and an XLA one. The other functions here have only an XLA form.
"""

from oarlock.embedding.kernels._dispatch import (
    admit_keys,
    fill,
    find_keys,
    lookup,
    update,
    write_rows,
)
from oarlock.embedding.kernels._registry import describe, has_native_update, select
from oarlock.embedding.kernels.base import (
    Context,
    Entries,
    Levels,
    Segment,
    StackConfig,
    Storage,
    TableKernels,
    context_without_table,
)
from oarlock.embedding.kernels.xla import (
    current_weights,
    distinct_keys,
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
    "admit_keys",
    "context_without_table",
    "current_weights",
    "describe",
    "distinct_keys",
    "fill",
    "find_keys",
    "gather_rows",
    "has_native_update",
    "lookup",
    "select",
    "squared_gradient_norm",
    "touched_rows",
    "update",
    "write_rows",
]
