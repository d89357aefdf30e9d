"""Turns a job's raw rows into a schema and encoded examples, in these steps.

1. `read_dataset` parses the files once, works out the label's head, and picks the validation rows.
2. `fit_first_schema` fits the features of a new model, or `grow_schema` extends a trained one's.
3. `Examples` encodes every row once, into shuffle stores for training and for validation.

`splits` has the ways to divide rows between training and validation.
"""

from oarlock.fitting.ingest._analysis import analyse
from oarlock.fitting.ingest._column_checks import (
    AnomalyShares,
    adapt_usual_shares,
    measure_anomalies,
    warn_of_changed_columns,
)
from oarlock.fitting.ingest._dataset import Dataset, ReadingRules, Sample, read_dataset
from oarlock.fitting.ingest._drift import Drift, calendar_day_features, make_unknown, unknown_shares
from oarlock.fitting.ingest._effects import effective_weights
from oarlock.fitting.ingest._encoding import (
    FOLD,
    LABEL,
    WEIGHT,
    Examples,
    LabelledChunk,
)
from oarlock.fitting.ingest._first_schema import FirstSchema, fit_first_schema
from oarlock.fitting.ingest._growth import NEW_ROW, WaitingValues, grow_schema, old_rows
from oarlock.fitting.ingest._holdout import Holdout, HoldoutKind, stratified_folds
from oarlock.fitting.ingest._inference import ColumnDecision, describe_columns
from oarlock.fitting.ingest._row_counts import RowCounts
from oarlock.fitting.ingest._side_files import read_side_tables, update_side_tables
from oarlock.fitting.ingest._timeline import Timeline

__all__ = [
    "FOLD",
    "LABEL",
    "NEW_ROW",
    "WEIGHT",
    "AnomalyShares",
    "ColumnDecision",
    "Dataset",
    "Drift",
    "Examples",
    "FirstSchema",
    "Holdout",
    "HoldoutKind",
    "LabelledChunk",
    "ReadingRules",
    "RowCounts",
    "Sample",
    "Timeline",
    "WaitingValues",
    "adapt_usual_shares",
    "analyse",
    "calendar_day_features",
    "describe_columns",
    "effective_weights",
    "fit_first_schema",
    "grow_schema",
    "make_unknown",
    "measure_anomalies",
    "old_rows",
    "read_dataset",
    "read_side_tables",
    "stratified_folds",
    "unknown_shares",
    "update_side_tables",
    "warn_of_changed_columns",
]
