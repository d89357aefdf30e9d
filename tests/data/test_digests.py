import hashlib

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from oarlock.data.sources._frame import FrameSource

COLUMNS = {"user": ["ab", "c", None], "price": [0.1, None, 3.0], "tags": [["a"], [], ["b", "c"]]}


def digest(table):
    return FrameSource("The table", table).digest()


@pytest.mark.parametrize("kind", [dict, pa.table, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "change",
    [
        {"user": ["a", "bc", None]},
        {"user": ["ab", "c", ""]},
        {"user": ["ab", None, "c"]},
        {"price": [np.nextafter(0.1, 1).item(), None, 3.0]},
        {"tags": [["a"], ["b"], ["c"]]},
    ],
)
def test_any_change_to_a_table_changes_its_digest(kind, change):
    assert digest(kind(COLUMNS)) == digest(kind(COLUMNS)) != digest(kind(COLUMNS | change))


def test_a_digest_does_not_depend_on_how_a_table_lies_in_memory():
    table = pa.table(COLUMNS)
    assert digest(pa.concat_tables([table[:1], table, table[1:]])[1:4]) == digest(table)


def test_a_run_of_version_2_recognises_its_table():
    source = FrameSource("The table", {"user": ["a", None]})
    assert source.digest_of_version_2() == hashlib.sha256(b"['user']'a'None").hexdigest()
