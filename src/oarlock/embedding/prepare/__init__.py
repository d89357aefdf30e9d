"""Checks a batch of ids, and packs it for the kernels.

`Preparer` takes one of three paths, which give the same results:

- NumPy, which defines them. `check_feature_ids` brings each feature's ids into one form, and
  `prepare_batch` has each stack's features packed together and moves them to the devices.
- `_native` does all of that in one C++ call, for a batch that goes to one device.
- `_traced` does it in XLA operations, for ids that are on the devices already.

A batch with keys takes the first path, where they are only copied.
"""

from oarlock.embedding.prepare._batch import Packer
from oarlock.embedding.prepare._features import FeatureIds, check_feature_ids, share_shape
from oarlock.embedding.prepare._ids import FeatureShape, Ids
from oarlock.embedding.prepare._packing import (
    KeyedEntries,
    bag_scales,
    count_entries,
    pack_entries,
    pack_keys,
)
from oarlock.embedding.prepare._preparer import Preparer

__all__ = [
    "FeatureIds",
    "FeatureShape",
    "Ids",
    "KeyedEntries",
    "Packer",
    "Preparer",
    "bag_scales",
    "check_feature_ids",
    "count_entries",
    "pack_entries",
    "pack_keys",
    "share_shape",
]
