"""Trains a ready model from raw data: what `oarlock train` and `oarlock.fit` do.

`config` has the settings. `ingest` reads the rows, splits them, and fits their schema, which gives
a `job`. `run` trains that job in a `run_folder`, and `report` draws the result. `api` is the entry
from Python, and `planning` describes a job to the planner without training it.
"""
