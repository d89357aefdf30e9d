"""The fitted encoders that turn raw rows into a ready model's inputs. They are stored with it.

A column gives one or more *features*. A categorical feature gives ids in a table, and a numeric
feature gives a position on a piecewise-linear function that the model learns. A *cross* gives an
id for a combination of features. `Schema` holds them all, with the head.
"""

from oarlock.models.schema._audit import ValueAudit
from oarlock.models.schema._categorical import UNKNOWN_ID, CategoricalFeature
from oarlock.models.schema._constants import ModelConstants
from oarlock.models.schema._coverage import Coverage
from oarlock.models.schema._crosses import CountedCross, Cross, Factor, count_ids
from oarlock.models.schema._declaration import Declaration
from oarlock.models.schema._declared import DeclaredFeature
from oarlock.models.schema._index import TextIndex, representatives
from oarlock.models.schema._numeric import FrequencyFeature, NumericFeature
from oarlock.models.schema._schema import (
    CATEGORICAL,
    CROSSES,
    ITEM_WEIGHTS,
    POSITIONS,
    UNUSED_TABLE,
    AnyCross,
    Encoded,
    IdFeature,
    PositionFeature,
    Schema,
)
from oarlock.models.schema._side_tables import NO_ROW, Join, SideTable, joined
from oarlock.models.schema._storage import (
    FORMAT_VERSION,
    refuse_version_1,
    schema_from_json,
    schema_to_json,
)
from oarlock.models.schema._trees import MAX_SPLIT_LEVELS, Split, Tree

__all__ = [
    "CATEGORICAL",
    "CROSSES",
    "FORMAT_VERSION",
    "ITEM_WEIGHTS",
    "MAX_SPLIT_LEVELS",
    "NO_ROW",
    "POSITIONS",
    "UNKNOWN_ID",
    "UNUSED_TABLE",
    "AnyCross",
    "CategoricalFeature",
    "CountedCross",
    "Coverage",
    "Cross",
    "Declaration",
    "DeclaredFeature",
    "Encoded",
    "Factor",
    "FrequencyFeature",
    "IdFeature",
    "Join",
    "ModelConstants",
    "NumericFeature",
    "PositionFeature",
    "Schema",
    "SideTable",
    "Split",
    "TextIndex",
    "Tree",
    "ValueAudit",
    "count_ids",
    "joined",
    "refuse_version_1",
    "representatives",
    "schema_from_json",
    "schema_to_json",
]
