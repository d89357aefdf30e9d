"""Checks a batch of ids on the host, and packs it for the kernels."""

from oarlock.embedding.prepare._ids import Ids

__all__ = ["Ids"]
