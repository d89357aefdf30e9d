"""Optimizers that update table rows and, as Optax transformations, any pytree of parameters.

Each optimizer states its formula once, in `rule`. `Optimizer` adds clipping, decay and schedules
around it, and the module `tables` offers the same step to the table kernels.
"""

from oarlock.optim._adagrad import FTRL, Adagrad, AdagradMomentum, RowwiseAdagrad
from oarlock.optim._moving_average import Adadelta, Adam, RMSProp
from oarlock.optim._optimizer import Optimizer, Slot
from oarlock.optim._sgd import SGD, Momentum

__all__ = [
    "FTRL",
    "SGD",
    "Adadelta",
    "Adagrad",
    "AdagradMomentum",
    "Adam",
    "Momentum",
    "Optimizer",
    "RMSProp",
    "RowwiseAdagrad",
    "Slot",
]
