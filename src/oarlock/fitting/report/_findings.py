"""What a page needs to know of the data and of the model. A run keeps it as report.json."""

import json
from dataclasses import dataclass
from typing import Self

import pydantic

from oarlock._base.checks import check_format_version
from oarlock._base.remote import join
from oarlock.training.folder import Folder

FINDINGS_FILE = "report.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Rates:
    """The shares of the rows whose value is missing or unknown. None is for "cannot be told"."""

    missing: float | None = None
    unknown: float | None = None


@dataclass(frozen=True)
class ColumnFindings:
    """How one column is used, and its rates in the training and the validation rows."""

    name: str
    use: str
    detail: str
    training: Rates = Rates()
    validation: Rates = Rates()


@dataclass(frozen=True)
class Roc:
    """The ROC curve of one class against all others."""

    name: str
    #: The share of the rows that have the class.
    share: float
    auc: float
    #: The rates of false and of true positives.
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class CalibrationBin:
    """The means of some rows with similar predictions."""

    predicted: float
    actual: float
    rows: int


@dataclass(frozen=True)
class LabelFindings:
    """The quality of one of several labels."""

    name: str
    #: A key of `HEADS`.
    task: str
    rocs: list[Roc]
    calibration: list[CalibrationBin]


class Findings(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """All that was measured of a run's best model."""

    format_version: int = _FORMAT_VERSION
    #: The step of the model that was measured.
    step: int
    training_rows: int
    validation_rows: int
    #: Whether each validation row is scored by the one member that did not train on it.
    overlap: bool
    #: How many validation rows the ROC curves and the calibration are from.
    sampled_rows: int
    #: How many each column's importance is from.
    shuffled_rows: int
    rocs: list[Roc]
    calibration: list[CalibrationBin]
    #: A model of several labels has these in place of the two above.
    labels: list[LabelFindings] = []
    columns: list[ColumnFindings]
    #: By column and metric, how much the metric changes when the column is shuffled.
    importance: dict[str, dict[str, float]]
    #: A phrase for the devices that trained it.
    devices: str
    #: By table, how it was placed on those.
    shardings: dict[str, str]

    @classmethod
    def read(cls, folder: Folder) -> Self:
        path = join(folder.location, FINDINGS_FILE)
        try:
            values = json.loads(folder.read(FINDINGS_FILE))
            check_format_version(path, values["format_version"], _FORMAT_VERSION)
            return cls.model_validate(values)
        except (json.JSONDecodeError, UnicodeError, pydantic.ValidationError, KeyError, TypeError):
            raise ValueError(
                f"{path} is cut off or changed. The run's `oarlock train` writes it again."
            ) from None
