"""The columns of `oarlock.columns` as a config file declares them, under [[features]]."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pydantic
from pydantic import Field

from oarlock import columns
from oarlock._base.bags import positions, starts_of
from oarlock.columns._categorical import Column, read_lines
from oarlock.data._cells import Cells, Chunk
from oarlock.data._lists import items_of, newest
from oarlock.models.schema._views import MAX_SLOTS, padded

_SETTINGS = {
    "hashed": ("key buckets", "weights"),
    "vocabulary": ("key", "values file oov_buckets default weights"),
    "identity": ("key buckets", "default weights"),
    "bucketized": ("key boundaries", "width weights"),
    "crossed": ("keys buckets", ""),
    "numeric": ("key", "width default"),
}
_INTEGER = r"^-?\d{1,18}$"


class Declaration(pydantic.BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    kind: Literal["hashed", "vocabulary", "identity", "bucketized", "crossed", "numeric"]
    key: str | None = None
    keys: "list[str | Declaration] | None" = None
    buckets: Annotated[int, Field(ge=1, le=10**9)] | None = None
    values: list[str | int] | None = None
    file: str | None = None
    oov_buckets: int | None = None
    default: int | float | None = None
    boundaries: list[float] | None = None
    width: Annotated[int, Field(ge=1, le=MAX_SLOTS)] | None = None
    #: The column that has a number for each id.
    weights: str | None = None
    #: Makes it a sequence, whose places are not pooled.
    max_length: Annotated[int, Field(ge=1, le=MAX_SLOTS)] | None = None
    #: Features that name one table share its rows.
    table: str | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        needed, optional = (set(names.split()) for names in _SETTINGS[self.kind])
        optional |= set() if self.kind == "numeric" else {"max_length", "table"}
        given = set(self.model_dump(exclude_none=True)) - {"kind"}
        if odd := (needed - given) | (given - needed - optional):
            raise ValueError(
                f"a {self.kind} feature needs {' and '.join(sorted(needed))}, and may have "
                f"{', '.join(sorted(optional))}; check {min(odd)}"
            )
        if self.kind == "vocabulary" and (self.values is None) == (self.file is None):
            raise ValueError("a vocabulary needs either values or a file")
        return self

    @property
    def columns(self) -> list[str]:
        keys = [key for k in self.keys or () for key in ([k] if isinstance(k, str) else k.columns)]
        return [name for name in (self.key, *keys, self.weights) if name is not None]

    def changed(self, change: Any) -> "Declaration":
        """With the settings that `change(declaration)` gives, here and in its keys."""
        keys = self.keys and [k if isinstance(k, str) else k.changed(change) for k in self.keys]
        own = self.model_copy(update={"keys": keys})
        return own.model_copy(update=change(own))

    def whole(self, find: Any) -> "Declaration":
        """With its files read in, and its columns named as `find` spells them."""

        def change(own: Declaration) -> dict[str, Any]:
            keys = own.keys and [find(k) if isinstance(k, str) else k for k in own.keys]
            values = read_lines(Path(own.file)) if own.file else own.values
            names = {"key": own.key and find(own.key), "weights": own.weights and find(own.weights)}
            return names | {"keys": keys, "values": values, "file": None}

        return self.changed(change)

    def column(self, alias: str = "0") -> Column:
        """It reads `inputs`, which have other names, since two keys may read one column."""
        own: Any = self
        key = f"{self.key}{_mark(alias)}"
        if self.kind == "crossed":
            keys = [
                f"{k}{_mark(f'{alias}.{i}')}" if isinstance(k, str) else k.column(f"{alias}.{i}")
                for i, k in enumerate(own.keys)
            ]
            return columns.Crossed(keys, own.buckets)
        if self.kind == "hashed":
            return columns.Hashed(key, own.buckets)
        if self.kind == "identity":
            return columns.Identity(key, own.buckets, own.default)
        if self.kind == "bucketized":
            return columns.Bucketized(key, own.boundaries, width=self.width)
        return columns.Vocabulary(key, own.values, self.oov_buckets or 0, own.default)

    def inputs(self, chunk: Chunk, as_written: bool, alias: str = "0") -> dict[str, pa.Array]:
        if self.key is not None:
            lists = _lists(self.key, chunk[self.key], self.kind, as_written)
            return {f"{self.key}{_mark(alias)}": lists}
        found: dict[str, pa.Array] = {}
        for i, key in enumerate(self.keys or ()):
            own = (
                Declaration.model_construct(kind="hashed", key=key) if isinstance(key, str) else key
            )
            found |= own.inputs(chunk, as_written, f"{alias}.{i}")
        return found


@dataclass(frozen=True)
class Declared:
    """A view whose ids are those of TensorFlow's column."""

    declaration: Declaration
    slots: int
    #: As for a `Category`.
    as_written: bool = False
    kind: Literal["declared"] = "declared"

    @staticmethod
    def fit(declaration: Declaration, sample: Chunk) -> "Declared":
        longest = int(Declared(declaration, 1).bags(sample).lengths.max())
        return Declared(declaration, declaration.max_length or min(max(longest, 1), MAX_SLOTS))

    @property
    def columns(self) -> list[str]:
        return self.declaration.columns

    @property
    def rows(self) -> int:
        return self._column.buckets

    @property
    def size(self) -> str:
        return f"{self.declaration.kind}, {self.rows:,} rows"

    def bags(self, chunk: Chunk) -> Any:
        table, column = self.declaration.inputs(chunk, self.as_written), self._column
        if (weights := self.declaration.weights) is not None:
            numbers = _lists(weights, chunk[weights], "bucketized", self.as_written)
            table[weights + _mark("weights")] = numbers
            column = columns.Weighted(column, weights + _mark("weights"))
        bags = column.encode(table)
        if len(outside := bags.values[(bags.values < 0) | (bags.values >= self.rows)]):
            raise ValueError(
                f"Column {self.declaration.key!r} has the id {outside[0]}, outside its "
                f"{self.rows:,} buckets. Give the feature more buckets, or a default."
            )
        return bags

    def encode(self, chunk: Chunk) -> Any:
        bags = self.bags(chunk) if self.as_written else newest(self.bags(chunk), self.slots)
        return padded(bags, self.slots, self.declaration.max_length is None)

    @functools.cached_property
    def _column(self) -> Column:
        try:
            return self.declaration.column()
        except TypeError as error:
            raise ValueError(str(error)) from None


def _mark(alias: str) -> str:
    return "" if alias == "0" else f" ({alias})"


def _lists(name: str, cells: Cells, kind: str, as_written: bool) -> pa.Array:
    """Each row's items, in the type that a column of this kind takes."""
    items, lengths = items_of(cells, as_written)
    values = items.array
    if kind in ("identity", "bucketized"):
        is_fine = items.matches(_INTEGER) if kind == "identity" else ~np.isnan(items.numbers)
        if not is_fine.all():
            what = "an integer" if kind == "identity" else "a number"
            raise ValueError(
                f"Column {name!r} has {items.first(~is_fine)[1][:40]!r}, and its feature needs "
                f"{what}."
            )
        values = values.cast(pa.int64()) if kind == "identity" else pa.array(items.numbers)
    own = lengths[cells.codes]
    taken = values.take(items.codes[positions(starts_of(lengths)[cells.codes], own)])
    return pa.LargeListArray.from_arrays(np.append(0, own).cumsum(), taken)
