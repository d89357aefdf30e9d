"""Feature columns, which turn the raw values of a table into ids for an embedding table.

They give the same ids as TensorFlow's feature columns, so a table that was trained with those
keeps its meaning. In every column a null is a missing value, "" is a value like any other, and a
cell that holds a list is a bag of values.

Example:
    >>> import oarlock as ol
    >>> tags = ol.columns.Vocabulary("tags", ["new", "sale"])
    >>> bags = tags.encode({"tags": [["sale", "new"], [], ["sale"]]})
    >>> bags.values.tolist(), bags.lengths.tolist()
    ([1, 0, 1], [2, 0, 1])
"""

from oarlock.columns._categorical import Hashed, Identity, Vocabulary
from oarlock.columns._composite import Sequence, Shared, Weighted
from oarlock.columns._crossed import Crossed
from oarlock.columns._numeric import Bucketized, Numeric

__all__ = [
    "Bucketized",
    "Crossed",
    "Hashed",
    "Identity",
    "Numeric",
    "Sequence",
    "Shared",
    "Vocabulary",
    "Weighted",
]
