"""A feature as the user declares it, under [[features]] in a config file."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import pydantic
from pydantic import Field

from oarlock.columns.base import read_lines
from oarlock.models.schema._padding import MAX_ITEMS


class _Settings(NamedTuple):
    required: set[str]
    optional: set[str]


#: The settings that every kind with ids may have.
_OF_IDS = {"max_length", "table"}
_SETTINGS_BY_KIND = {
    "hashed": _Settings({"key", "buckets"}, {"weights"} | _OF_IDS),
    "vocabulary": _Settings(
        {"key"}, {"values", "file", "oov_buckets", "default", "weights"} | _OF_IDS
    ),
    "identity": _Settings({"key", "buckets"}, {"default", "weights"} | _OF_IDS),
    "bucketized": _Settings({"key", "boundaries"}, {"width", "weights"} | _OF_IDS),
    "crossed": _Settings({"keys", "buckets"}, _OF_IDS),
    "numeric": _Settings({"key"}, {"width", "default"}),
}


class Declaration(pydantic.BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The arguments of one of the classes in `oarlock.columns`, which `kind` names."""

    kind: Literal["hashed", "vocabulary", "identity", "bucketized", "crossed", "numeric"]
    key: str | None = None
    keys: "list[str | Declaration] | None" = None
    buckets: Annotated[int, Field(ge=1, le=10**9)] | None = None
    values: list[str | int] | None = None
    file: str | None = None
    oov_buckets: int | None = None
    default: int | float | None = None
    boundaries: list[float] | None = None
    width: Annotated[int, Field(ge=1, le=MAX_ITEMS)] | None = None
    #: The column that has a weight for each id.
    weights: str | None = None
    #: Makes the feature a sequence of this length, whose positions are not pooled.
    max_length: Annotated[int, Field(ge=1, le=MAX_ITEMS)] | None = None
    #: Features that name the same table share its rows.
    table: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_settings(self) -> Self:
        required, optional = _SETTINGS_BY_KIND[self.kind]
        given = set(self.model_dump(exclude_none=True)) - {"kind"}
        wrong = (required - given) | (given - required - optional)
        if wrong:
            raise ValueError(
                f"a {self.kind} feature needs {' and '.join(sorted(required))}, and may have "
                f"{', '.join(sorted(optional))}; check {min(wrong)}"
            )
        if self.kind == "vocabulary" and (self.values is None) == (self.file is None):
            raise ValueError("a vocabulary needs either values or a file")
        return self

    @property
    def columns(self) -> list[str]:
        """The columns that the feature reads."""
        names = [self.key]
        for key in self.keys or ():
            names += [key] if isinstance(key, str) else key.columns
        return [name for name in (*names, self.weights) if name is not None]

    def with_files_under(self, folder: Path) -> "Declaration":
        """Returns a copy whose vocabulary files are taken relative to `folder`."""
        return self._updated(lambda part: {"file": str(folder / part.file)} if part.file else {})

    def resolved(self, find_column: Callable[[str], str]) -> "Declaration":
        """Returns a copy with its files read in, and its columns spelled by `find_column`."""

        def changes(part: Declaration) -> dict[str, object]:
            found: dict[str, object] = {"file": None}
            if part.file:
                found["values"] = read_lines(Path(part.file))
            if part.key:
                found["key"] = find_column(part.key)
            if part.weights:
                found["weights"] = find_column(part.weights)
            if part.keys:
                found["keys"] = [find_column(k) if isinstance(k, str) else k for k in part.keys]
            return found

        return self._updated(changes)

    def _updated(self, changes: Callable[["Declaration"], dict[str, object]]) -> "Declaration":
        """Applies `changes` to the declarations among a cross's keys, and then to this one."""
        result = self
        if self.keys:
            keys = [key if isinstance(key, str) else key._updated(changes) for key in self.keys]
            result = self.model_copy(update={"keys": keys})
        return result.model_copy(update=changes(result))
