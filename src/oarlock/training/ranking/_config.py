"""A run's settings. None means "work it out", and the resolved values are saved with the run."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field, PositiveInt

from oarlock._checks import check_format_version, suggest
from oarlock.data._schema import Use

#: Of the config, and of the run folder that holds it.
FORMAT_VERSION = 1


class Config(pydantic.BaseModel, extra="forbid", frozen=True, strict=True, allow_inf_nan=False):
    format_version: int = FORMAT_VERSION
    label: str | None = None
    positive: str | None = None
    init_from: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: PositiveInt = 100
    patience: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    dim: Annotated[int, Field(ge=1, le=1024)] = 16
    hidden: list[Annotated[int, Field(ge=1, le=16384)]] = Field(default=[128, 128])
    table_learning_rate: Annotated[float, Field(gt=0)] = 0.05
    dense_learning_rate: Annotated[float, Field(gt=0)] = 0.001
    l2: Annotated[float, Field(ge=0)] | None = None
    unknown_rate: Annotated[float, Field(ge=0, lt=1)] = 0.05
    columns: dict[str, Use] = Field(default={})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            values = tomllib.loads(path.read_text("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{path} is not UTF-8 TOML: {error}.") from None
        check_format_version(path, values.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
        return cls._checked(values, f"{path}: ")

    def replace(self, **changes: Any) -> Self:
        """A copy with those of `changes` that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        return self._checked(self.model_dump(exclude_unset=True) | given, "")

    def resolved(self, rows: int) -> Self:
        """With the settings that follow from the number of training rows."""
        batch_size = min(self.batch_size or min(max(rows // 100, 128), 1024), rows)
        steps_per_epoch = -(-rows // batch_size)
        return self.replace(
            batch_size=batch_size,
            # An epoch of a small file is too few steps to judge progress by.
            patience=self.patience or max(3, -(-100 // steps_per_epoch)),
            l2=50 / rows if self.l2 is None else self.l2,
        )

    @classmethod
    def _checked(cls, values: dict[str, Any], where: str) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                message = f"there is no setting {name!r}. {suggest(name, cls.model_fields)}"
            else:
                message = f"{name} is {first['input']!r}. {first['msg']}."
            raise ValueError(where + message) from None
