"""Predicts what XLA would make of a JAX function, and what that would cost.

`Traced` holds a function's jaxpr, and `analyse` takes that through these passes:

1. `_builder` turns the jaxpr into a `_graph.Graph`.
2. `_partitioning` gives each array its shape on one device, and adds the collectives.
3. `_lowering` makes the rewrites that depend on the platform.
4. `_program` groups operations into kernels (`_fusion`), adds the copies that updating in place
   needs (`_copies`), and puts the kernels in order (`_scheduling`).
5. `_accounting` adds up the kernels' times (`_timing`), and `_memory` finds the peak.
6. `_donations` names the arguments that would cost less if they were donated.

The passes imitate XLA's own. Their rules were worked out on the `DEVELOPMENT` programs of
benchmarks/cost_programs.py, and benchmarks/cost_accuracy.py checks them on others.

`Runner` and `record_body_counts` run a traced function, for `measure` and for calibration.
"""

from oarlock.cost.estimator._analysis import Analysis, analyse
from oarlock.cost.estimator._recording import record_body_counts
from oarlock.cost.estimator._runner import Runner
from oarlock.cost.estimator._traced import ArrayArgument, Traced

__all__ = ["Analysis", "ArrayArgument", "Runner", "Traced", "analyse", "record_body_counts"]
