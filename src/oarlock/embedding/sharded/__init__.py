"""Stacks that are spread over a mesh. The same kernels run inside each shard."""

from oarlock.embedding.sharded._engine import ShardedEngine
from oarlock.embedding.sharded._placement import Grid

__all__ = ["Grid", "ShardedEngine"]
