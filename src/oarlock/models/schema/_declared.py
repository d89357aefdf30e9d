"""Categorical features that the user has declared. Their ids are those of `oarlock.columns`."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pydantic

from oarlock import columns
from oarlock._base.bags import Bags, positions, starts_of
from oarlock.columns.base import Column
from oarlock.data.cells import Cells, Chunk, Mask
from oarlock.data.lists import items_of, newest
from oarlock.models.schema._declaration import Declaration
from oarlock.models.schema._padding import MAX_ITEMS, FeatureIds, pad

_INTEGER = r"^-?\d{1,18}$"
#: The path of a declaration that is not within a cross. A cross's keys have "0.0", "0.1" and so on.
_TOP = "0"


@dataclass(frozen=True)
class DeclaredFeature:
    """Gives each row a list of ids, as TensorFlow's feature column of that kind would.

    Attributes:
        declaration: The user's settings, with any vocabulary file read in.
        max_items: The length that lists are cut or padded to.
        as_written: Whether lists are read as format version 2 did: their items are not respelled,
            and a long list keeps its first items.
    """

    declaration: Declaration
    max_items: Annotated[int, pydantic.Field(alias="slots")]
    as_written: bool = False
    kind: Literal["declared"] = "declared"

    @staticmethod
    def fit(declaration: Declaration, sample: Chunk) -> "DeclaredFeature":
        """Makes room for the sample's longest list, unless the user has set a length."""
        longest = int(DeclaredFeature(declaration, 1).bags(sample).lengths.max())
        max_items = declaration.max_length or min(max(longest, 1), MAX_ITEMS)
        return DeclaredFeature(declaration, max_items)

    @property
    def columns(self) -> list[str]:
        return self.declaration.columns

    @property
    def num_ids(self) -> int:
        return self._column.buckets

    @property
    def is_sequence(self) -> bool:
        """Whether the network sees each position apart, and not their sum."""
        return self.declaration.max_length is not None

    @property
    def summary(self) -> str:
        return f"{self.declaration.kind}, {self.num_ids:,} rows"

    def encode(self, chunk: Chunk) -> FeatureIds:
        bags = self.bags(chunk)
        if not self.as_written:
            bags = newest(bags, self.max_items)
        return pad(bags, self.max_items, normalize=not self.is_sequence)

    def bags(self, chunk: Chunk) -> Bags:
        """Returns all of each row's ids, however many there are."""
        inputs = self._inputs(self.declaration, chunk, _TOP)
        column = self._column
        weights = self.declaration.weights
        if weights is not None:
            name = _input_name(weights, "weights")
            inputs[name] = self._typed_lists(weights, chunk[weights], "bucketized")
            column = columns.Weighted(column, name)
        bags = column.encode(inputs)
        outside = bags.values[(bags.values < 0) | (bags.values >= self.num_ids)]
        if len(outside):
            raise ValueError(
                f"Column {self.declaration.key!r} has the id {outside[0]}, outside its "
                f"{self.num_ids:,} buckets. Give the feature more buckets, or a default."
            )
        return bags

    @functools.cached_property
    def _column(self) -> Column:
        try:
            return _build_column(self.declaration, _TOP)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def _inputs(self, declaration: Declaration, chunk: Chunk, path: str) -> dict[str, pa.Array]:
        """Returns the table that `_build_column(declaration, path)` reads."""
        if declaration.key is not None:
            lists = self._typed_lists(declaration.key, chunk[declaration.key], declaration.kind)
            return {_input_name(declaration.key, path): lists}
        inputs: dict[str, pa.Array] = {}
        for position, key in enumerate(declaration.keys or ()):
            key_path = f"{path}.{position}"
            if isinstance(key, str):
                inputs[_input_name(key, key_path)] = self._typed_lists(key, chunk[key], "hashed")
            else:
                inputs |= self._inputs(key, chunk, key_path)
        return inputs

    def _typed_lists(self, name: str, cells: Cells, kind: str) -> pa.Array:
        """Returns each row's items, in the type that a column of this kind takes."""
        items, lengths = items_of(cells, self.as_written)
        values = items.array
        if kind == "identity":
            _require(name, items, items.matches(_INTEGER), "an integer")
            values = values.cast(pa.int64())
        elif kind == "bucketized":
            _require(name, items, ~np.isnan(items.numbers), "a number")
            values = pa.array(items.numbers)
        row_lengths = lengths[cells.codes]
        row_items = positions(starts_of(lengths)[cells.codes], row_lengths)
        offsets = np.append(np.int64(0), row_lengths).cumsum()
        return pa.LargeListArray.from_arrays(offsets, values.take(items.codes[row_items]))


def _build_column(declaration: Declaration, path: str) -> Column:
    # Pydantic has checked that the kind's settings are there, and the column checks their types.
    settings: Any = declaration
    if declaration.kind == "crossed":
        keys: list[str | Column] = []
        for position, key in enumerate(settings.keys):
            if isinstance(key, str):
                keys.append(_input_name(key, f"{path}.{position}"))
            else:
                keys.append(_build_column(key, f"{path}.{position}"))
        return columns.Crossed(keys, settings.buckets)
    name = _input_name(settings.key, path)
    if declaration.kind == "hashed":
        return columns.Hashed(name, settings.buckets)
    if declaration.kind == "identity":
        return columns.Identity(name, settings.buckets, settings.default)
    if declaration.kind == "bucketized":
        return columns.Bucketized(name, settings.boundaries, width=settings.width)
    return columns.Vocabulary(name, settings.values, settings.oov_buckets or 0, settings.default)


def _input_name(column: str, path: str) -> str:
    """Names an input by its path too, since two keys may read one column in different types."""
    return column if path == _TOP else f"{column} ({path})"


def _require(name: str, items: Cells, is_valid: Mask, requirement: str) -> None:
    if not is_valid.all():
        raise ValueError(
            f"Column {name!r} has {items.example(~is_valid)[:40]!r}, and its feature needs "
            f"{requirement}."
        )
