"""Embedding tables: their description, lookup and sparse update."""

from oarlock._base.id_checks import Bags
from oarlock.embedding._dots import pairwise_dots
from oarlock.embedding._embedding import Embedding
from oarlock.embedding._plain import lookup
from oarlock.embedding._specs import Feature, Quantization, Table

__all__ = ["Bags", "Embedding", "Feature", "Quantization", "Table", "lookup", "pairwise_dots"]
