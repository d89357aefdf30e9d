"""The engines for stacks of keyed tables. `kernels/keys.py` has the rules of their map.

- `_layout` says which shard holds each bucket, and `_tally` what is counted for each table.
- `_engine` turns keys into rows on one device, and `_sharded` sends each key to its shard first.
- `_contents` moves a table's keys and rows between capacities, on the host.
"""

from oarlock.embedding.keyed._contents import SHARED, KnownKeys, packed, unpacked
from oarlock.embedding.keyed._engine import KeyedEngine, KeyedStorage, key_map_of
from oarlock.embedding.keyed._layout import stored_shapes
from oarlock.embedding.keyed._sharded import ShardedKeyedEngine
from oarlock.embedding.keyed._tally import COUNTERS, Tally

__all__ = [
    "COUNTERS",
    "SHARED",
    "KeyedEngine",
    "KeyedStorage",
    "KnownKeys",
    "ShardedKeyedEngine",
    "Tally",
    "key_map_of",
    "packed",
    "stored_shapes",
    "unpacked",
]
