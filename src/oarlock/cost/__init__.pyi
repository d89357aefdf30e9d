from ._estimate import estimate
from ._measure import measure
from ._results import Cost
from .comparison import compare
from .devices import Hardware, hardware
from .plans import Plan
from .traffic import Traffic

__all__ = ["Cost", "Hardware", "Plan", "Traffic", "compare", "estimate", "hardware", "measure"]
