"""Train models with large embedding tables on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock import columns, cost, optim, parallel, profiler, serving, tracer, training
    from oarlock.data._reader import Reader
    from oarlock.embedding import (
        Bags,
        Embedding,
        Feature,
        Quantization,
        Table,
        lookup,
        pairwise_dots,
    )
    from oarlock.training import Trainer
    from oarlock.training.ranking._api import fit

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
_HOMES = dict.fromkeys(
    ["Bags", "Embedding", "Feature", "Quantization", "Table", "lookup", "pairwise_dots"],
    "embedding",
)
_HOMES |= {"Reader": "data._reader", "Trainer": "training", "fit": "training.ranking._api"}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `oarlock --help` and the pytest plugin do not import JAX.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("oarlock")
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"oarlock.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__:
        return importlib.import_module(f"oarlock.{name}")
    raise AttributeError(f"module 'oarlock' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
