import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.data.cells import TEXT, Cells
from oarlock.data.plain_values import plain_cells
from oarlock.data.spelling import canonical

KINDS = [
    st.text("-/:_01aAnN", max_size=4),
    st.sampled_from(["a", "007", "-0", "NULL", "True", "n/a", "", "a b", " a", "1.0", "1e+05"]),
    st.sampled_from([10**16, 1e16, 12, 12.0, 0.0, -0.0, 1e-4, 1e15, 2**70]),
    st.text("-.019", max_size=4),
    st.integers(),
    st.floats(),
    st.floats(width=32),
    st.floats(-1e3, 1e3, width=32),
]


@settings(max_examples=400)
@given(
    st.one_of(*(st.lists(kind, max_size=4) for kind in [*KINDS, st.one_of(st.none(), *KINDS)])),
    st.sampled_from([1, 64]),
)
def test_the_short_cuts_spell_values_as_arrow_does(values, repeats):
    text = pa.array([None if value is None else str(value) for value in values], TEXT)
    expected = canonical(text).to_pylist() * repeats
    cells = plain_cells(values * repeats)
    assert cells.by_row().to_pylist() == expected
    np.testing.assert_array_equal(cells.numbers, Cells(cells.array, cells.codes).numbers)
