"""What a retrain needs to know of the data behind a model, besides the model's weights.

A run stores this as evidence.npz.
"""

import dataclasses
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pydantic

from oarlock.data.cells import Integers
from oarlock.fitting.ingest import NEW_ROW, AnomalyShares, Drift, RowCounts, WaitingValues

#: Each update keeps this share of the past's evidence, so that an old model can still move.
_KEPT_SHARE = 0.98
#: The array of the file that holds the summary, as JSON. The others are named for their tables.
_SUMMARY_ARRAY = "notes"


@dataclass(frozen=True)
class DataSummary:
    """What has been seen of all the data so far.

    Attributes:
        rows: The weight of all rows, in which the older ones count less.
        drift: What is new in later rows.
        waiting: The values that are still too rare for a row.
        usual: How often each column usually has each anomaly.
    """

    rows: float
    drift: Drift = field(default_factory=Drift)
    waiting: WaitingValues = field(default_factory=list)
    usual: AnomalyShares = field(default_factory=dict)


@dataclass(frozen=True)
class Evidence:
    """How much data has trained each row of a model's tables, and a summary of that data."""

    counts: RowCounts
    summary: DataSummary

    def carried_over(self, old_rows: Mapping[str, Integers], new_rows: float) -> "Evidence":
        """Discounts the evidence for an update, and moves it to the tables of a grown schema.

        Args:
            old_rows: By table, the row that each new row has been, or `NEW_ROW`.
            new_rows: How many rows of data the update has.
        """
        # A small file must not make the model forget more than it brings.
        share = max(_KEPT_SHARE, 1 - new_rows / self.summary.rows / 2)
        counts: RowCounts = {}
        for table, rows in old_rows.items():
            discounted = np.where(rows == NEW_ROW, 0, share * self.counts[table][rows])
            counts[table] = discounted.astype(np.float32)
        return Evidence(counts, dataclasses.replace(self.summary, rows=share * self.summary.rows))

    def plus(self, counts: RowCounts, rows: float) -> "Evidence":
        """Adds the counts of more data, whose total weight is `rows`."""
        totals = {table: x + counts[table].astype(np.float32) for table, x in self.counts.items()}
        return Evidence(totals, dataclasses.replace(self.summary, rows=self.summary.rows + rows))

    def to_bytes(self) -> bytes:
        summary = pydantic.TypeAdapter(DataSummary).dump_json(self.summary)
        arrays = {table: counts.astype(np.float32) for table, counts in self.counts.items()}
        buffer = io.BytesIO()
        np.savez(
            buffer,
            allow_pickle=False,
            **arrays,
            **{_SUMMARY_ARRAY: np.frombuffer(summary, np.uint8)},
        )
        return buffer.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "Evidence":
        """Reads what `to_bytes` has written, or raises a ValueError."""
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as stored:
                arrays = dict(stored)
            summary = arrays.pop(_SUMMARY_ARRAY).tobytes()
        except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError) as error:
            raise ValueError(str(error)) from None
        return Evidence(arrays, pydantic.TypeAdapter(DataSummary).validate_json(summary))
