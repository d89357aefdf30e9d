"""The schema: how a model sees rows. It is stored with the model, and never encodes differently."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pydantic
from numpy.typing import DTypeLike, NDArray

from oarlock._base.types import HostArray
from oarlock.data.cells import Chunk, Floats, Integers, Mask, count_rows, in_parallel
from oarlock.data.notations import Notation
from oarlock.models.heads import StoredHead
from oarlock.models.schema._categorical import UNKNOWN_ID, CategoricalFeature
from oarlock.models.schema._constants import ModelConstants
from oarlock.models.schema._crosses import Cross
from oarlock.models.schema._declared import DeclaredFeature
from oarlock.models.schema._numeric import FrequencyFeature, NumericFeature

IdFeature: TypeAlias = Annotated[
    CategoricalFeature | DeclaredFeature, pydantic.Field(discriminator="kind")
]
PositionFeature: TypeAlias = NumericFeature | FrequencyFeature
#: Arrays with a first axis of rows. `Schema.encode` describes them.
Encoded: TypeAlias = dict[str, HostArray]

# The keys of `Encoded`. The first two also name the model's tables. Checkpoints and exported
# programs have these spellings.
CATEGORICAL = "views"
CROSSES = "crosses"
ITEM_WEIGHTS = "weights"
POSITIONS = "positions"

#: Fewer rows than this are not worth the cost of starting threads.
_MIN_THREADED_ROWS = 4096

_Feature = TypeVar("_Feature")
_Result = TypeVar("_Result")


class FeatureValues(NamedTuple):
    """Encoded rows, with an array for each feature."""

    #: For each categorical feature, its own ids from 0: [rows], or [rows, max_items] for a list.
    ids: list[Integers]
    #: For each list feature, of shape [rows, max_items].
    item_weights: list[Floats]
    #: For each numeric feature, of shape [rows].
    positions: list[HostArray]


class Bag(NamedTuple):
    """Neighbouring ids of one list feature, whose vectors the network adds up."""

    feature: int
    size: int


@dataclass(frozen=True)
class Schema:
    """The features and the head of one model.

    All categorical features share one table and all crosses another, so that nothing is done once
    per column. A feature's *number* is its position in `categorical + numeric`. The aliases are the
    keys under which the fields are stored.

    Attributes:
        categorical: The features that give ids. The single-valued ones come before the lists.
        prior_stds: For each feature and then for each cross, the standard deviation of its effects
            on the label. It is empty until those have been measured.
        headerless_columns: How many columns the training files had if they had no header.
        constant: What the training rows say without any column: the share of each class, or the
            mean encoded quantity. Format version 2 has none.
        notations: How the columns write their values, for those that are not read in the standard
            way. Rows are read by them before they are encoded.
    """

    head: Annotated[StoredHead, pydantic.Field(alias="label")]
    categorical: Annotated[list[IdFeature], pydantic.Field(alias="views")]
    numeric: Annotated[list[PositionFeature], pydantic.Field(alias="curves")]
    crosses: list[Cross] = field(default_factory=list)
    prior_stds: Annotated[list[float], pydantic.Field(alias="spreads")] = field(
        default_factory=list
    )
    headerless_columns: Annotated[int, pydantic.Field(alias="unnamed")] = 0
    constant: list[float] | None = None
    model_constants: ModelConstants = field(default_factory=ModelConstants)
    notations: dict[str, Notation] = field(default_factory=dict)

    # The columns and the features

    @functools.cached_property
    def columns(self) -> list[str]:
        """The columns that the model reads."""
        names = [name for feature in self.categorical for name in feature.columns]
        names += [feature.column for feature in self.numeric if isinstance(feature, NumericFeature)]
        return list(dict.fromkeys(names))

    @functools.cached_property
    def list_columns(self) -> list[str]:
        """The columns whose cells may have several items."""
        names = []
        for feature in self.categorical:
            if feature.max_items > 1:
                names += feature.columns
        for numeric in self.numeric:
            if isinstance(numeric, NumericFeature) and numeric.part not in (None, "time", 0):
                names.append(numeric.column)
        return names

    @functools.cached_property
    def num_single(self) -> int:
        """The number of categorical features that give one id for each row."""
        return sum(not feature.max_items for feature in self.categorical)

    @property
    def bags(self) -> list[Bag]:
        """A bag for each list feature, but one for each position of a sequence."""
        bags = []
        for number, feature in enumerate(self.categorical):
            if isinstance(feature, DeclaredFeature) and feature.is_sequence:
                bags += [Bag(number, 1)] * feature.max_items
            elif feature.max_items:
                bags.append(Bag(number, feature.max_items))
        return bags

    @functools.cached_property
    def cross_dependencies(self) -> list[list[int]]:
        """For each cross, the numbers of the categorical features whose ids it depends on."""
        dependencies = []
        for cross in self.crosses:
            numbers = []
            for factor in cross.factors:
                feature = self._feature(factor.feature)
                if isinstance(feature, FrequencyFeature):
                    numbers.append(feature.source)
                elif not isinstance(feature, NumericFeature):
                    numbers.append(factor.feature)
            dependencies.append(numbers)
        return dependencies

    def column_of(self, number: int) -> str:
        """Returns the column that a feature reads, or its several columns joined by "and"."""
        feature = self._feature(number)
        if isinstance(feature, FrequencyFeature):
            return self.column_of(feature.source)
        if isinstance(feature, NumericFeature):
            return feature.column
        return " and ".join(feature.columns)

    def name_of(self, number: int) -> str:
        """Returns a phrase for a feature, such as "the hour of time"."""
        feature = self._feature(number)
        if isinstance(feature, FrequencyFeature):
            return f"the count of {self.name_of(feature.source)}"
        if isinstance(feature, CategoricalFeature) and feature.part:
            return f"the {feature.part} of {feature.column}"
        return self.column_of(number)

    # The layout of the tables

    @functools.cached_property
    def feature_offsets(self) -> NDArray[np.int64]:
        """The first table row of each categorical feature, and then the size of the table."""
        offset_of_owner: dict[str | int, int] = {}
        offsets = []
        end = 0
        for number, feature in enumerate(self.categorical):
            # Declared features that name the same table share their rows.
            owner: str | int = number
            if isinstance(feature, DeclaredFeature) and feature.declaration.table:
                owner = feature.declaration.table
            if owner not in offset_of_owner:
                offset_of_owner[owner] = end
                end += feature.num_ids
            offsets.append(offset_of_owner[owner])
        return np.array([*offsets, max(end, 1)])

    @functools.cached_property
    def cross_offsets(self) -> NDArray[np.int64]:
        """The first table row of each cross, and then the size of the table."""
        return np.cumsum([0, *(cross.num_ids for cross in self.crosses)])

    @property
    def table_sizes(self) -> dict[str, int]:
        """The number of rows of each table. A model without crosses has only one."""
        sizes = {CATEGORICAL: int(self.feature_offsets[-1])}
        if self.crosses:
            sizes[CROSSES] = int(self.cross_offsets[-1])
        return sizes

    def row_ranges(self, table: str) -> list[slice]:
        """Returns the rows of each feature, or of each cross, in the table of that name."""
        if table == CATEGORICAL:
            offsets = self.feature_offsets
            sizes = [feature.num_ids for feature in self.categorical]
        else:
            offsets = self.cross_offsets
            sizes = [cross.num_ids for cross in self.crosses]
        starts = offsets[:-1].tolist()
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]

    @functools.cached_property
    def id_widths(self) -> list[int]:
        """How many columns of `encoded[CATEGORICAL]` each categorical feature has."""
        return [max(feature.max_items, 1) for feature in self.categorical]

    @functools.cached_property
    def unknown_rows(self) -> NDArray[np.int32]:
        """For each single-valued feature, the table row of values that have none of their own."""
        return (self.feature_offsets[: self.num_single] + UNKNOWN_ID).astype(np.int32)

    # Encoding

    def encode(self, chunk: Chunk) -> Encoded:
        """Turns rows into the model's inputs.

        Returns:
            CATEGORICAL: Table rows, of shape [rows, sum of `id_widths`].
            CROSSES: Table rows, of shape [rows, crosses].
            ITEM_WEIGHTS: A weight for each of the lists' ids, which is 0 for padding.
            POSITIONS: Of shape [rows, numeric features], with NaN for a missing value.
        """
        rows = count_rows(chunk)
        values = self.encode_features(chunk)
        levels = self.discretize(values.ids, values.positions) if self.crosses else []
        cross_ids = _map(lambda cross: cross.encode(levels), self.crosses, rows)
        return {
            CATEGORICAL: _stack(values.ids, rows, np.int32) + self._offset_of_each_id,
            CROSSES: _stack(cross_ids, rows, np.int32) + self.cross_offsets[:-1].astype(np.int32),
            ITEM_WEIGHTS: _stack(values.item_weights, rows, np.float32),
            POSITIONS: _stack(values.positions, rows, np.float32),
        }

    def encode_features(self, chunk: Chunk) -> FeatureValues:
        """Encodes each feature on its own, without the crosses or the tables' offsets."""
        rows = count_rows(chunk)
        pieces = self.model_constants.pieces
        encoded = _map(lambda feature: feature.encode(chunk), self.categorical, rows)
        ids = [feature.ids for feature in encoded]
        weights = [feature.weights for feature in encoded if feature.weights is not None]
        positions = _map(lambda feature: feature.encode(chunk, ids, pieces), self.numeric, rows)
        return FeatureValues(ids, weights, positions)

    def discretize(self, ids: Sequence[Integers], positions: Sequence[HostArray]) -> list[Integers]:
        """Returns each feature's *levels*, which are the integers that crosses combine.

        A categorical feature's level is its id, in a form that stays the same when rows move. A
        numeric feature's is the piece that it lies on, with missing values far past the last.
        """
        levels = []
        for feature, feature_ids in zip(self.categorical, ids, strict=True):
            if isinstance(feature, CategoricalFeature) and not feature.max_items:
                feature_ids = feature.stable_ids(feature_ids)
            levels.append(feature_ids)
        pieces = self.model_constants.pieces
        for position in positions:
            # Unlike `minimum`, `fmin` replaces NaN.
            levels.append(np.fmin(np.minimum(position, pieces - 1), 2 * pieces).astype(np.int32))
        return levels

    def is_unknown(self, encoded: Encoded) -> Mask:
        """Returns whether each value has no row of its own, of shape [rows, `num_single`]."""
        return encoded[CATEGORICAL][:, : self.num_single] == self.unknown_rows

    def _feature(self, number: int) -> IdFeature | PositionFeature:
        if number < len(self.categorical):
            return self.categorical[number]
        return self.numeric[number - len(self.categorical)]

    @functools.cached_property
    def _offset_of_each_id(self) -> NDArray[np.int32]:
        return np.repeat(self.feature_offsets[:-1], self.id_widths).astype(np.int32)


def _map(
    function: Callable[[_Feature], _Result], features: Sequence[_Feature], rows: int
) -> list[_Result]:
    if rows >= _MIN_THREADED_ROWS:
        return in_parallel(function, features)
    return [function(feature) for feature in features]


def _stack(parts: Sequence[HostArray], rows: int, dtype: DTypeLike) -> HostArray:
    """Puts arrays of shape [rows] or [rows, n] side by side."""
    if not parts:
        return np.zeros((rows, 0), dtype)
    # Writing each part as whole lines is quick, and then one transposition serves for all.
    lines = [part[None] if part.ndim == 1 else part.T for part in parts]
    return np.concatenate(lines, dtype=dtype).T
