"""What a function or a set of tables will cost, from shapes alone."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.cost._compare import compare
    from oarlock.cost._measure import measure
    from oarlock.cost._records import Cost
    from oarlock.cost.devices import Hardware, hardware
    from oarlock.cost.estimator import estimate
    from oarlock.cost.plans import Plan
    from oarlock.cost.traffic import Traffic

_MODULES = {
    "Cost": "_records",
    "Hardware": "devices",
    "Plan": "plans",
    "Traffic": "traffic",
    "compare": "_compare",
    "estimate": "estimator",
    "hardware": "devices",
    "measure": "_measure",
}
__all__ = ["Cost", "Hardware", "Plan", "Traffic", "compare", "estimate", "hardware", "measure"]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that reading a profile does not import JAX.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
