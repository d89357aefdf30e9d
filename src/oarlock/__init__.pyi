from . import columns, cost, optim, parallel, profiler, serving, tracer, training
from .data.reader import Reader
from .embedding import Bags, Embedding, Feature, Quantization, Table, lookup, pairwise_dots
from .fitting.api import fit
from .training import Trainer

__version__: str

__all__ = [
    "Bags",
    "Embedding",
    "Feature",
    "Quantization",
    "Reader",
    "Table",
    "Trainer",
    "columns",
    "cost",
    "fit",
    "lookup",
    "optim",
    "pairwise_dots",
    "parallel",
    "profiler",
    "serving",
    "tracer",
    "training",
]
