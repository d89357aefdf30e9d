"""The settings of a run, as flags, a TOML file and the keywords of `oarlock.fit` give them.

None means "work it out". The values that were worked out are saved with the run.
"""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

import pydantic
from pydantic import Field, PositiveInt

from oarlock._base import remote
from oarlock._base.checks import check_format_version
from oarlock._base.options import option
from oarlock._base.types import JsonObject
from oarlock.data.spelling import folded_name
from oarlock.fitting._invalid_settings import describe_invalid
from oarlock.models.heads import Task
from oarlock.models.ranking.architecture import Architecture
from oarlock.models.ranking.families import FamilyName
from oarlock.models.schema import FORMAT_VERSION, Declaration, refuse_version_1

#: How the model reads a column. "both" is as a category and as a number.
Use: TypeAlias = Literal["category", "number", "both", "time", "list", "ignore"]
#: Which rows are held out for validation.
Split: TypeAlias = Literal["latest", "groups", "random"]

_Width: TypeAlias = Annotated[int, Field(ge=1, le=1024)]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Hyperparameters:
    """The settings that training reads, once all of them have been worked out."""

    seed: int
    epochs: int
    patience: int
    batch_size: int
    l2: float
    table_learning_rate: float
    dense_learning_rate: float
    unknown_rate: float


class Config(pydantic.BaseModel, extra="forbid", frozen=True, strict=True, allow_inf_nan=False):
    """All settings. docs/guides/models.md says what each one means, and what its default is."""

    format_version: int = FORMAT_VERSION
    label: str | list[str] | None = None
    task: Task | dict[str, Task] | None = None
    positive: str | dict[str, str] | None = None
    weight: str | None = None
    weight_is_count: bool | None = None
    negative_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    init_from: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: PositiveInt | None = None
    patience: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    split_by: str | None = None
    split: Split | None = None
    model: FamilyName | None = None
    members: Annotated[int, Field(ge=1, le=32)] | None = None
    dim: _Width | None = None
    dims: dict[str, _Width] | None = None
    numeric_dim: _Width | None = None
    hidden: list[Annotated[int, Field(ge=1, le=16384)]] | None = None
    crosses: bool | None = None
    table_learning_rate: Annotated[float, Field(gt=0)] | None = None
    dense_learning_rate: Annotated[float, Field(gt=0)] | None = None
    l2: Annotated[float, Field(ge=0)] | None = None
    unknown_rate: Annotated[float, Field(ge=0, lt=1)] | None = None
    min_count: PositiveInt | None = None
    max_values: Annotated[int, Field(ge=1, le=10**8)] | None = None
    columns: dict[str, Use] = Field(default={})
    features: list[Declaration] | None = None

    @classmethod
    def load(cls, path: remote.Location) -> Self:
        """Reads a TOML file of any supported format version, as settings of the current one."""
        values = _read_toml(path)
        del values["format_version"]
        config = cls._validate(values, prefix=f"{path}: ")
        if config.features is None:
            return config
        folder = Path(path).absolute().parent
        return config.replace(features=[x.with_files_under(folder) for x in config.features])

    @classmethod
    def of(
        cls,
        path: remote.Location | None,
        ignore: str | Iterable[str] | None = (),
        has_validation: bool = False,
        **settings: Any,
    ) -> Self:
        """Combines a file's settings with those that the user has given directly.

        Args:
            path: A TOML file, if there is one.
            ignore: Columns to leave out.
            has_validation: Whether rows to validate on are given, which overrides the file's split.
            **settings: They override the file's, unless they are None.

        Raises:
            ValueError: If a setting does not exist or is out of range.
        """
        config = cls.load(path) if path else cls()
        if has_validation or settings.get("split_by") or settings.get("split") == "random":
            config = config.without("split_by", "split")
        ignored = dict.fromkeys([ignore] if isinstance(ignore, str) else ignore or (), "ignore")
        settings["columns"] = config.columns | dict(settings.get("columns") or {}) | ignored
        labels = settings.get("label")
        if isinstance(labels, list | tuple):
            distinct = list(dict.fromkeys(labels))
            settings["label"] = distinct[0] if len(distinct) == 1 else distinct or None
        parent = settings.get("init_from")
        if parent:
            absolute = parent if remote.is_remote(parent) else Path(parent).resolve()
            settings["init_from"] = os.fspath(absolute)
        return config.replace(**settings)

    def replace(self, **changes: object) -> Self:
        """Returns a copy with those of `changes` that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        return self._validate(self.model_dump(exclude_unset=True) | given)

    def without(self, *names: str) -> Self:
        """Returns a copy in which these settings are still to be worked out."""
        return self._validate(self.model_dump(exclude_unset=True, exclude=set(names)))

    def with_defaults(self, **defaults: object) -> Self:
        """Returns a copy in which `defaults` take the place of the settings that are None."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.replace(**unset)

    def architecture(self) -> Architecture:
        """Returns the settings that shape the weights, which must have been worked out."""
        return Architecture(
            name=resolved(self.model),
            dim=resolved(self.dim),
            hidden=resolved(self.hidden),
            members=resolved(self.members),
            negative_rate=self.share_of_negatives_kept,
            dims=self.dims or {},
            numeric_dim=self.numeric_dim,
        )

    def hyperparameters(self) -> Hyperparameters:
        """Returns the settings for training, which must have been worked out."""
        return Hyperparameters(
            seed=self.seed,
            epochs=resolved(self.epochs),
            patience=resolved(self.patience),
            batch_size=resolved(self.batch_size),
            l2=resolved(self.l2),
            table_learning_rate=resolved(self.table_learning_rate),
            dense_learning_rate=resolved(self.dense_learning_rate),
            unknown_rate=resolved(self.unknown_rate),
        )

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    def for_label(self, setting: str | dict[str, str] | None, label: str) -> str | None:
        """Returns what `task` or `positive` says for one label. A single value is for all."""
        if not isinstance(setting, dict):
            return setting
        for name in setting:
            if folded_name(name) not in map(folded_name, self.labels):
                raise ValueError(f"{name!r} has a task or a positive class, but is no label.")
        return {folded_name(name): value for name, value in setting.items()}.get(folded_name(label))

    @property
    def share_of_negatives_kept(self) -> float:
        return 1.0 if self.negative_rate is None else self.negative_rate

    @classmethod
    def _validate(cls, values: Mapping[str, object], prefix: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            errors = error.errors()
            # Of the ways to read a cross's key, the last is the one that got furthest.
            details = errors[-1] if "keys" in errors[0]["loc"] else errors[0]
            # Pydantic also lists the branches of a union in the location, with brackets.
            parts = [str(part) for part in details["loc"]]
            name = ".".join(part for part in parts if "[" not in part and part != "str")
            known = Declaration.model_fields if "." in name else cls.model_fields
            if not prefix and name in known:
                # The value is not from a file, so it was given as a flag or a keyword.
                name = option(name).removesuffix("=")
            raise ValueError(prefix + describe_invalid(details, name, known)) from None


def resolved(setting: _T | None) -> _T:
    """Returns a setting that an earlier stage has worked out."""
    if setting is None:
        raise ValueError("A run's config.toml has lost a setting. Restore it or train again.")
    return setting


def describe_use(use: str) -> str:
    """Returns how a table of columns shows a use."""
    return {"both": "category + number", "ignore": "ignored"}.get(use, use)


def format_version_of(path: remote.Location) -> int:
    """Returns the format version of a config file, and so of the run folder that holds it."""
    return _read_toml(path)["format_version"]


def _read_toml(path: remote.Location) -> JsonObject:
    try:
        values = tomllib.loads(remote.read(path).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not UTF-8 TOML: {error}.") from None
    version = values.setdefault("format_version", FORMAT_VERSION)
    check_format_version(path, version, FORMAT_VERSION)
    refuse_version_1(path, version)
    return values
