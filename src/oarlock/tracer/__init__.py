"""Records values inside a compiled step, and names the line that made the first NaN.

`trace(fn)` instruments a function, much as a sanitizer instruments a C program:

1. JAX turns the function into a jaxpr, and `_graph` turns that into a *graph* of operations and
   values. `_analysis` finds what holds for every run, such as which values are embedding tables.
2. `_tensors` names the values, and `_selection` chooses those to trace.
3. `_interpreter` evaluates the graph under `jax.jit`, while `_instrumentation` adds operations to
   it. These compute *records*, such as a tensor's norm, which leave the compiled program as extra
   results (`_records`, `_recorder`, `_statistics`). The host is not called back during the step.
4. If a result is not finite, `_blame` runs the step again. This *replay* carries a shadow array
   beside each value (`_causes`), which says for every NaN or infinity at which *site* it began:
   an argument, a constant, a table's row or an operation (`_sites`).

`_program` ties these together for one signature, and `_function` handles the Python call.
`session` applies the tracer to a trainer's steps.
"""

from oarlock.tracer._first_bad import FirstBad
from oarlock.tracer._function import trace
from oarlock.tracer._heat_map import heat_map
from oarlock.tracer._points import point
from oarlock.tracer._tensorboard import write_tensorboard
from oarlock.tracer._tensors import Tensor
from oarlock.tracer._trace import Trace

__all__ = ["FirstBad", "Tensor", "Trace", "heat_map", "point", "trace", "write_tensorboard"]
