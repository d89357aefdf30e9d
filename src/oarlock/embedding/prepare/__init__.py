"""Checks a batch of ids on the host, and packs it for the kernels.

`check_feature_ids` brings each feature's ids into one form. `prepare_batch` has each stack's
features packed together, and moves the result to the devices as `Ids`.
"""

from oarlock.embedding.prepare._batch import Packer, prepare_batch
from oarlock.embedding.prepare._features import FeatureIds, check_feature_ids
from oarlock.embedding.prepare._ids import FeatureShape, Ids
from oarlock.embedding.prepare._packing import bag_scales, count_entries, pack_entries

__all__ = [
    "FeatureIds",
    "FeatureShape",
    "Ids",
    "Packer",
    "bag_scales",
    "check_feature_ids",
    "count_entries",
    "pack_entries",
    "prepare_batch",
]
