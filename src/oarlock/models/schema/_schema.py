"""The schema: how a model sees rows. It is stored with the model, and never encodes differently."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pydantic
from numpy.typing import DTypeLike, NDArray

from oarlock._base.types import HostArray
from oarlock.data.cells import Chunk, Floats, Integers, Mask, count_rows
from oarlock.data.notations import Notation
from oarlock.data.threads import in_parallel
from oarlock.models.heads import JointHead, StoredHead
from oarlock.models.schema._categorical import UNKNOWN_ID, CategoricalFeature
from oarlock.models.schema._constants import ModelConstants
from oarlock.models.schema._crosses import CountedCross, Cross
from oarlock.models.schema._declared import DeclaredFeature
from oarlock.models.schema._names import distinct_names, name_of_feature
from oarlock.models.schema._numeric import FrequencyFeature, NumericFeature
from oarlock.models.schema._padding import FeatureIds
from oarlock.models.schema._side_tables import Join, SideTable, joined
from oarlock.models.schema._trees import Forest, Tree

IdFeature: TypeAlias = Annotated[
    CategoricalFeature | DeclaredFeature, pydantic.Field(discriminator="kind")
]
PositionFeature: TypeAlias = NumericFeature | FrequencyFeature
AnyCross: TypeAlias = Cross | CountedCross | Tree
#: Arrays with a first axis of rows. `Schema.encode` describes them.
Encoded: TypeAlias = dict[str, HostArray]

# The keys of `Encoded`. Checkpoints and exported programs have the last three spellings.
CATEGORICAL = "categorical"
CROSSES = "crosses"
ITEM_WEIGHTS = "weights"
POSITIONS = "positions"
#: A model of numbers alone has a table of one row, so that all models are trained in one way.
UNUSED_TABLE = "unused"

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


@dataclass(frozen=True)
class Schema:
    """The features and the head of one model.

    A feature's *number* is its position in `categorical + numeric`. The aliases are the keys under
    which the fields are stored.

    Attributes:
        categorical: The features that give ids. The single-valued ones come before the lists.
        prior_stds: For each feature and then for each cross, the standard deviation of its effects
            on the label. It is empty until those have been measured.
        headerless_columns: How many columns the training files had if they had no header.
        constant: What the training rows say without any column: the share of each class, or the
            mean encoded quantity. Format version 2 has none.
        notations: How the columns write their values, for those that are not read in the standard
            way. Rows are read by them before they are encoded.
        side_tables: Give some of the columns, by an id that each row has.
    """

    head: Annotated[StoredHead | JointHead, pydantic.Field(alias="label")]
    categorical: Annotated[list[IdFeature], pydantic.Field(alias="views")]
    numeric: Annotated[list[PositionFeature], pydantic.Field(alias="curves")]
    crosses: list[AnyCross] = field(default_factory=list)
    prior_stds: Annotated[list[float], pydantic.Field(alias="spreads")] = field(
        default_factory=list
    )
    headerless_columns: Annotated[int, pydantic.Field(alias="unnamed")] = 0
    constant: list[float] | None = None
    model_constants: ModelConstants = field(default_factory=ModelConstants)
    notations: dict[str, Notation] = field(default_factory=dict)
    side_tables: list[SideTable] = field(default_factory=list)

    # The columns and the features

    @functools.cached_property
    def columns(self) -> list[str]:
        """The columns that the model reads."""
        names = [name for feature in self.categorical for name in feature.columns]
        names += [feature.column for feature in self.numeric if isinstance(feature, NumericFeature)]
        return list(dict.fromkeys(names))

    @functools.cached_property
    def request_columns(self) -> list[str]:
        """The columns that rows must have: the ids of the side tables, and not their columns."""
        keys = {name: table.key for table in self.side_tables for name in table.columns}
        return list(dict.fromkeys(keys.get(name, name) for name in self.columns))

    @functools.cached_property
    def joins(self) -> list[Join]:
        return [Join(table, self.notations) for table in self.side_tables]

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

    @functools.cached_property
    def lookup_features(self) -> dict[int, CategoricalFeature]:
        """By their numbers, the features that look up one id for each value of their column."""
        single = enumerate(self.categorical[: self.num_single])
        return {
            number: x for number, x in single if isinstance(x, CategoricalFeature) and not x.part
        }

    @functools.cached_property
    def keyed_crosses(self) -> list[Cross | CountedCross]:
        """The crosses that have a key for each of their combinations, which are all but trees."""
        return [cross for cross in self.crosses if not isinstance(cross, Tree)]

    @functools.cached_property
    def trees(self) -> list[Tree]:
        """The crosses that are trees. They come after all others."""
        return [cross for cross in self.crosses if isinstance(cross, Tree)]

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

    def name_of_cross(self, cross: AnyCross) -> str:
        """Returns a phrase such as "user x the hour of time"."""
        name = " x ".join(self.name_of(factor.feature) for factor in cross.factors)
        return f"the count of {name}" if isinstance(cross, CountedCross) else name

    def name_of(self, number: int) -> str:
        """Returns a phrase for a feature, such as "the hour of time"."""
        feature = self._feature(number)
        if isinstance(feature, FrequencyFeature):
            return f"the count of {self.name_of(feature.source)}"
        if isinstance(feature, CategoricalFeature) and feature.part:
            return f"the {feature.part} of {feature.column}"
        return self.column_of(number)

    # The tables

    @functools.cached_property
    def feature_names(self) -> list[str]:
        """A distinct name for each categorical feature, such as "user" or "time.hour"."""
        return distinct_names(map(name_of_feature, self.categorical), reserved=[CROSSES])

    @functools.cached_property
    def table_names(self) -> list[str]:
        """The table of each categorical feature. Those that share one know it by the first."""
        first_of_shared: dict[str, str] = {}
        names = []
        for feature, name in zip(self.categorical, self.feature_names, strict=True):
            if isinstance(feature, DeclaredFeature) and feature.declaration.table:
                name = first_of_shared.setdefault(feature.declaration.table, name)
            names.append(name)
        return names

    @functools.cached_property
    def table_sizes(self) -> dict[str, int]:
        """The number of rows of each table. All crosses have theirs in the table `CROSSES`."""
        pairs = zip(self.table_names, self.categorical, strict=True)
        sizes = {table: feature.num_ids for table, feature in pairs} or {UNUSED_TABLE: 1}
        if self.crosses:
            sizes[CROSSES] = int(self.cross_offsets[-1])
        return sizes

    @functools.cached_property
    def cross_offsets(self) -> NDArray[np.int64]:
        """The first table row of each cross, and then the size of the table."""
        return np.cumsum([0, *(cross.num_ids for cross in self.crosses)])

    @property
    def cross_rows(self) -> list[slice]:
        """The table rows of each cross."""
        return [slice(start, stop) for start, stop in pairwise(self.cross_offsets.tolist())]

    @functools.cached_property
    def id_widths(self) -> list[int]:
        """How many columns of `encoded[CATEGORICAL]` each categorical feature has."""
        return [max(feature.max_items, 1) for feature in self.categorical]

    # Encoding

    def joined(self, chunk: Chunk) -> Chunk:
        """Adds the side tables' columns to rows that have `request_columns`."""
        return joined(chunk, self.joins)

    def encode(
        self,
        chunk: Chunk,
        is_counted: Mask | bool = False,
        value_ids: Mapping[int, Integers] | None = None,
    ) -> Encoded:
        """Turns rows into the model's inputs.

        Args:
            chunk: The rows, with all of `columns`. `joined` adds those of the side tables.
            is_counted: Which of them the schema has been fitted to, or extended by.
            value_ids: For `lookup_features`, the id of each of the column's `values`, if the caller
                has looked them up already.

        Returns:
            CATEGORICAL: Each feature's own ids, of shape [rows, sum of `id_widths`].
            CROSSES: Table rows, of shape [rows, crosses].
            ITEM_WEIGHTS: A weight for each of the lists' ids, which is 0 for padding.
            POSITIONS: Of shape [rows, numeric features], with NaN for a missing value.
        """
        rows = count_rows(chunk)
        values = self.encode_features(chunk, value_ids)
        levels = self.discretize(values.ids, values.positions) if self.crosses else []
        cross_ids = _map(lambda cross: cross.encode(levels, is_counted), self.keyed_crosses, rows)
        if self.trees:
            cross_ids.append(self._forest.encode(levels))
        return {
            CATEGORICAL: _stack(values.ids, rows, np.int32),
            CROSSES: _stack(cross_ids, rows, np.int32) + self.cross_offsets[:-1].astype(np.int32),
            ITEM_WEIGHTS: _stack(values.item_weights, rows, np.float32),
            POSITIONS: _stack(values.positions, rows, np.float32),
        }

    def encode_features(
        self, chunk: Chunk, value_ids: Mapping[int, Integers] | None = None
    ) -> FeatureValues:
        """Encodes each feature on its own, without the crosses."""
        rows = count_rows(chunk)
        pieces = self.model_constants.pieces

        def encode(number: int) -> FeatureIds:
            feature = self.categorical[number]
            if value_ids and number in value_ids:
                return FeatureIds(value_ids[number].take(chunk[feature.columns[0]].codes))
            return feature.encode(chunk)

        encoded = _map(encode, range(len(self.categorical)), rows)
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
        return encoded[CATEGORICAL][:, : self.num_single] == UNKNOWN_ID

    @functools.cached_property
    def _forest(self) -> Forest:
        return Forest(self.trees)

    def _feature(self, number: int) -> IdFeature | PositionFeature:
        if number < len(self.categorical):
            return self.categorical[number]
        return self.numeric[number - len(self.categorical)]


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
