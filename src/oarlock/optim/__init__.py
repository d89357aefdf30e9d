"""Update rules that serve dense pytrees (as Optax transformations) and table rows alike."""

from oarlock.optim._adagrad import FTRL, Adagrad, AdagradMomentum, RowwiseAdagrad
from oarlock.optim._averaged import Adadelta, Adam, RMSProp
from oarlock.optim._base import Optimizer, Slot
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
