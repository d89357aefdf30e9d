"""The engine for stacks that are split over a mesh. The same kernels run on each device.

- `_placement` says which shard holds each row and column.
- `_routing` lists, on the host, the distinct rows that each device's share of a batch needs.
- `_exchange` fetches those rows from their shards, and sends their gradients back.
- `_share` pools a device's bags from the rows that it has fetched, and sums their gradients.
- `_engine` joins these into a lookup and an update, and `_shard_io` loads and reads tables.
"""

from oarlock.embedding.sharded._engine import ShardedEngine
from oarlock.embedding.sharded._exchange import Request, RowExchange, RowGradients
from oarlock.embedding.sharded._routing import split_by_device
from oarlock.embedding.sharded._share import DeviceShare, without_device_axis

__all__ = [
    "DeviceShare",
    "Request",
    "RowExchange",
    "RowGradients",
    "ShardedEngine",
    "split_by_device",
    "without_device_axis",
]
