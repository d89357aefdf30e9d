"""A trainer for any JAX model, with or without tables, that survives crashes."""

from oarlock.models.metrics import BinaryMetrics, RegressionMetrics
from oarlock.storage.tensorflow import read_tensorflow
from oarlock.training._diagnosis_batch import load_batch
from oarlock.training._hooks import EarlyStopping, Hook
from oarlock.training._profiling import ProfileServer, Profiling
from oarlock.training._trainer import Trainer
from oarlock.training._warm import WarmStart

__all__ = [
    "BinaryMetrics",
    "EarlyStopping",
    "Hook",
    "ProfileServer",
    "Profiling",
    "RegressionMetrics",
    "Trainer",
    "WarmStart",
    "load_batch",
    "read_tensorflow",
]
