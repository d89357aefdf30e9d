"""A run's settings. None means "work it out", and the resolved values are saved with the run."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, PositiveInt

from oarlock._base.checks import check_format_version, suggest
from oarlock._base.remote import Location, is_remote, read
from oarlock.fitting.ingest._split import Split
from oarlock.fitting.ingest._uses import Use
from oarlock.models.schema._declared import Declaration
from oarlock.models.schema._labels import Task

#: Of the config, and of the run folder that holds it.
FORMAT_VERSION = 3
#: What version 1 had no setting for.
_IMPLIED_BY_VERSION_1 = {"task": "binary", "model": "deepfm", "members": 1}


class Config(pydantic.BaseModel, extra="forbid", frozen=True, strict=True, allow_inf_nan=False):
    format_version: int = FORMAT_VERSION
    label: str | None = None
    task: Task | None = None
    positive: str | None = None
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
    model: Literal["linear", "fm", "deepfm", "dlrm", "dcnv2"] | None = None
    members: Annotated[int, Field(ge=1, le=32)] | None = None
    dim: Annotated[int, Field(ge=1, le=1024)] | None = None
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
    def load(cls, path: Location) -> Self:
        values = _read(path)
        version = values.pop("format_version")
        config = cls._checked((_IMPLIED_BY_VERSION_1 if version == 1 else {}) | values, f"{path}: ")

        def beside_config(own: Declaration) -> dict[str, Any]:
            return {"file": own.file and str(Path(path).absolute().parent / own.file)}

        features = config.features and [own.changed(beside_config) for own in config.features]
        return config.replace(features=features)

    @classmethod
    def of(
        cls, path: Location | None, ignore: Any = (), has_validation: bool = False, **settings: Any
    ) -> Self:
        """The file's settings, if there is one, overridden by those given.

        `has_validation` says that files to validate on are given, which override the file's split.
        """
        config = cls.load(path) if path else cls()
        if has_validation or settings.get("split_by") or settings.get("split") == "random":
            config = config.without("split_by", "split")
        ignored = dict.fromkeys([ignore] if isinstance(ignore, str) else ignore or (), "ignore")
        settings["columns"] = config.columns | dict(settings.get("columns") or {}) | ignored
        if parent := settings.get("init_from"):
            settings["init_from"] = os.fspath(
                parent if is_remote(parent) else Path(parent).resolve()
            )
        return config.replace(**settings)

    def replace(self, **changes: Any) -> Self:
        """A copy with those of `changes` that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        return self._checked(self.model_dump(exclude_unset=True) | given, "")

    def without(self, *names: str) -> Self:
        """A copy in which these settings are to be worked out."""
        return self._checked(self.model_dump(exclude_unset=True, exclude=set(names)), "")

    def filled(self, **defaults: Any) -> Self:
        """A copy in which `defaults` stand for the settings that are None."""
        return self.replace(**{k: v for k, v in defaults.items() if getattr(self, k) is None})

    @classmethod
    def _checked(cls, values: dict[str, Any], where: str) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            # Of the ways to read a cross's key, the last is the one that got furthest.
            first = error.errors()[-1 if "keys" in error.errors()[0]["loc"] else 0]
            name = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            if first["type"] == "extra_forbidden":
                known = Declaration.model_fields if "." in name else cls.model_fields
                message = f"there is no setting {name!r}. {suggest(first['loc'][-1], known)}"
            elif first["type"] == "value_error":
                message = f"{name}: {first['ctx']['error']}."
            else:
                message = f"{name} is {first['input']!r:.200}. {first['msg']}."
            raise ValueError(where + message) from None


def version_of(path: Location) -> int:
    """Of a config file, and so of the run folder that holds it."""
    return _read(path)["format_version"]


def _read(path: Location) -> dict[str, Any]:
    try:
        values = tomllib.loads(read(path).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not UTF-8 TOML: {error}.") from None
    check_format_version(path, values.setdefault("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return values
