from . import columns, cost, optim, parallel, profiler, serving, tracer, training
from .data.reader import Reader
from .embedding import (
    Bags,
    Embedding,
    Feature,
    Keys,
    Quantization,
    Table,
    lookup,
    pairwise_dots,
    top_k,
)
from .fitting.api import fit, load
from .fitting.estimators import Classifier, Regressor
from .models.retrieval.softmax import sampled_softmax
from .training import Trainer

__version__: str

__all__ = [
    "Bags",
    "Classifier",
    "Embedding",
    "Feature",
    "Keys",
    "Quantization",
    "Reader",
    "Regressor",
    "Table",
    "Trainer",
    "columns",
    "cost",
    "fit",
    "load",
    "lookup",
    "optim",
    "pairwise_dots",
    "parallel",
    "profiler",
    "sampled_softmax",
    "serving",
    "top_k",
    "tracer",
    "training",
]
