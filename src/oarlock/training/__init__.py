"""A trainer for any JAX model, with or without tables, that survives crashes.

`Trainer` checks the user's arguments and holds a `Run`, which has the state and what acts on it.
Each call of `train` makes a `Loop` over that run. Batches pass from `_data` through `_feed` to the
compiled programs of `_steps`.
"""

from oarlock.models.metrics import BinaryMetrics, RegressionMetrics
from oarlock.models.retrieval.metrics import RetrievalMetrics
from oarlock.storage.batches import load_batch
from oarlock.storage.tensorflow import read_tensorflow
from oarlock.training._averaging import Averaging
from oarlock.training._early_stopping import EarlyStopping
from oarlock.training._hooks import Hook
from oarlock.training._model import Loss
from oarlock.training._profiling import ProfileServer, Profiling
from oarlock.training._trainer import Trainer
from oarlock.training._warm_start import WarmStart
from oarlock.training._wrappers import dense_only

__all__ = [
    "Averaging",
    "BinaryMetrics",
    "EarlyStopping",
    "Hook",
    "Loss",
    "ProfileServer",
    "Profiling",
    "RegressionMetrics",
    "RetrievalMetrics",
    "Trainer",
    "WarmStart",
    "dense_only",
    "load_batch",
    "read_tensorflow",
]
