"""Runs functions on many devices and processes, and feeds them."""

from oarlock.parallel._assignment import DeviceAssignment
from oarlock.parallel._collectives import CrossReplicaOptimizer, cross_replica_sum
from oarlock.parallel._host import on_host
from oarlock.parallel._infeed import Infeed
from oarlock.parallel._loops import repeat, while_loop
from oarlock.parallel._padding import Padded, pad
from oarlock.parallel._precision import in_bfloat16
from oarlock.parallel._replicas import batch_parallel, replicate, rewrite, shard, spread
from oarlock.parallel._system import System
from oarlock.parallel._topology import Topology
from oarlock.runtime.joining import initialize

__all__ = [
    "CrossReplicaOptimizer",
    "DeviceAssignment",
    "Infeed",
    "Padded",
    "System",
    "Topology",
    "batch_parallel",
    "cross_replica_sum",
    "in_bfloat16",
    "initialize",
    "on_host",
    "pad",
    "repeat",
    "replicate",
    "rewrite",
    "shard",
    "spread",
    "while_loop",
]
