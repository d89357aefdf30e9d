"""The public logs, each as training events and test events. `OARLOCK_TEST_DATA` has their files."""

import gzip
import os
from pathlib import Path

import numpy as np


def _lines(name):
    """A line is a user, and then that user's items."""
    with gzip.open(Path(os.environ["OARLOCK_TEST_DATA"], name), "rt") as file:
        return [np.array(line.split(), int) for line in file]


def _events(lines, part=slice(None)):
    items = [line[1:][part] for line in lines]
    return {
        "user": np.repeat([line[0] for line in lines], list(map(len, items))),
        "item": np.concatenate(items),
        "time": np.concatenate([np.arange(len(x)) for x in items]),
    }


def beauty():
    """Each user's last item is the test."""
    lines = _lines("beauty.txt.gz")
    return _events(lines, slice(-1)), _events(lines, slice(-1, None))


def gowalla():
    """LightGCN's split. The events have no order, so their "time" means nothing."""
    return _events(_lines("gowalla.train.txt.gz")), _events(_lines("gowalla.test.txt.gz"))
