"""What the page needs of the data and of the job. The run folder keeps it as report.json."""

import json
from dataclasses import dataclass
from typing import Self

import pydantic

from oarlock._base.checks import check_format_version
from oarlock._base.remote import join
from oarlock.training.folder import Folder

FORMAT_VERSION = 1
FINDINGS = "report.json"


@dataclass(frozen=True)
class Rates:
    """Shares of the rows. None is for what the encoded rows do not tell."""

    missing: float | None = None
    unknown: float | None = None


@dataclass(frozen=True)
class Column:
    name: str
    use: str
    detail: str
    training: Rates = Rates()
    validation: Rates = Rates()


@dataclass(frozen=True)
class Roc:
    """Of one class against all others."""

    name: str
    share: float
    auc: float
    #: The rates of false and of true positives.
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Bin:
    predicted: float
    actual: float
    rows: int


class Findings(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    format_version: int = FORMAT_VERSION
    #: Of the model that was measured.
    step: int
    training_rows: int
    validation_rows: int
    #: Whether each validation row is judged by the one member that did not train on it.
    overlap: bool
    #: How many validation rows the curves are from, and how many each column's importance is.
    sampled_rows: int
    shuffled_rows: int
    rocs: list[Roc]
    calibration: list[Bin]
    columns: list[Column]
    #: By column and metric, how much that changes when the column is shuffled.
    importance: dict[str, dict[str, float]]
    devices: str
    shardings: dict[str, str]

    @classmethod
    def of(cls, folder: Folder) -> Self:
        path = join(folder.location, FINDINGS)
        try:
            values = json.loads(folder.read(FINDINGS))
            check_format_version(path, values["format_version"], FORMAT_VERSION)
            return cls.model_validate(values)
        except (json.JSONDecodeError, UnicodeError, pydantic.ValidationError, KeyError, TypeError):
            raise ValueError(
                f"{path} is cut off or changed. The run's `oarlock train` writes it again."
            ) from None
