from unittest import mock

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.data.cells import TEXT
from oarlock.models.schema._index import TextIndex, representatives

# Past 256 bytes, values of one length share a hash.
PREFIXES = st.sampled_from(["", "12345678", "x" * 300])
VALUES = st.none() | st.builds(str.__add__, PREFIXES, st.text("aé\0", max_size=3))


@settings(max_examples=200)
@given(st.lists(VALUES, min_size=1, unique=True), st.lists(VALUES))
def test_it_finds_what_a_list_does(known, others):
    asked = [*others, *known]
    found = TextIndex(pa.array(known, TEXT)).find(pa.array(["cut off", *asked], TEXT)[1:])
    assert found.tolist() == [known.index(value) if value in known else -1 for value in asked]


@settings(max_examples=100)
@given(st.lists(VALUES))
def test_equal_values_and_no_others_have_one_representative(values):
    with mock.patch("oarlock.models.schema._index._CACHED_VALUES", 3):
        found = representatives(pa.array(values, TEXT)).tolist()
    assert [values[position] for position in found] == values
    assert len(set(found)) == len(set(values))


def test_many_ids_and_none():
    index = TextIndex(pa.array([f"{i:x}" for i in range(0, 100_000, 2)], TEXT))
    found = index.find(pa.array([f"{i:x}" for i in range(100_000)], TEXT))
    assert found.tolist() == [-1 if i % 2 else i // 2 for i in range(100_000)]
    assert index.find(pa.array([], TEXT)).tolist() == []
    assert index.find(pa.nulls(2).cast(TEXT)).tolist() == [-1, -1]
