"""Arithmetic on intervals, against sets of moments."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oarlock.profiler.analysis.intervals import IntervalSet, lanes


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), max_size=9).map(sorted))
def test_intervals_against_a_count_of_moments(spans):
    start, length = np.array(spans, np.int64).reshape(-1, 2).T
    moments = [set(range(a, a + n)) for a, n in spans]
    edges = np.arange(-7, 50, 7)
    expected = [len(set(range(a, a + 7)) & set().union(*moments)) for a in edges]
    assert IntervalSet.of(start, start + length).overlap(edges, edges + 7).tolist() == expected
    taken = [
        (lane, t)
        for lane, covered in zip(lanes(start, start + length), moments, strict=True)
        for t in covered
    ]
    assert len(taken) == len(set(taken))
