"""A stored model with a column of every kind, and rows with the scores recorded for them."""

import csv
from pathlib import Path

import numpy as np

STORED = Path(__file__).parents[1] / "cli"
EXPORT = STORED / "export-v2"
NAMES = "site", "ad", "hour", "price", "day", "tags", "town"

_RECORDS = list(csv.DictReader((STORED / "rows-v2.csv").read_text().splitlines()))
SCORES = np.array([float(record["export-v2"]) for record in _RECORDS])
_TYPES = {"hour": int, "price": float}
ROWS = [{n: _TYPES.get(n, str)(x[n]) if x[n] else None for n in NAMES} for x in _RECORDS]
COLUMNS = {name: [row[name] for row in ROWS] for name in NAMES}


def assert_scores(actual, expected=SCORES):
    """A score's last bits depend on the size of its batch."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=2e-6, rtol=0)
