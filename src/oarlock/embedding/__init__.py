"""Embedding tables: their description, their lookup and their sparse update.

`Embedding` groups tables into stacks, and gives each stack an engine. A batch goes down through:

- `prepare`, which checks and packs its ids on the host;
- an engine, for one device or, in `sharded`, for a mesh, or one in `keyed` for tables with keys;
- `kernels`, which read and write the rows on each device.

`planner` chooses how tables are sharded. The modules `stored`, `exported`, `structure` and
`diagnosis` are what checkpoints, exports and the Trainer need beyond the public names.
"""

from oarlock._base.bags import Bags
from oarlock.embedding._dots import pairwise_dots
from oarlock.embedding._embedding import Embedding
from oarlock.embedding._lookup import lookup
from oarlock.embedding._specs import Feature, Keys, Quantization, Table
from oarlock.embedding._top_k import top_k

__all__ = [
    "Bags",
    "Embedding",
    "Feature",
    "Keys",
    "Quantization",
    "Table",
    "lookup",
    "pairwise_dots",
    "top_k",
]
