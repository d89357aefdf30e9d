from hypothesis import given
from hypothesis import strategies as st

from oarlock.storage.regions import overlap

RANGES = st.builds(range, st.integers(0, 12), st.integers(0, 40), st.integers(1, 6))


@given(RANGES, RANGES)
def test_overlap_finds_every_shared_position(a, b):
    in_a, in_b = overlap((a,), (b,)) or ([slice(0)], [slice(0)])
    assert list(a[in_a[0]]) == list(b[in_b[0]]) == sorted({*a} & {*b})
