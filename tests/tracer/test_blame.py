"""Each planted fault is traced to its line, and no healthy program is blamed."""

import inspect

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.training._state import unwrap_prng_key
from tests.tracer import programs


def marked(function):
    lines, first = inspect.getsourcelines(function)
    return [(programs.__file__, first + i) for i, text in enumerate(lines) if "# fault" in text]


@pytest.mark.parametrize("make", programs.FAULTY, ids=lambda make: make.__name__)
def test_a_planted_fault_is_traced_to_its_line(make):
    function, args, expected = make()
    trace = ol.tracer.trace(function, level=0)(*args)[1]
    bad = trace.first_bad
    assert not trace.untraced
    assert (bad.file, bad.line) in marked(make), str(bad)
    assert {name: getattr(bad, name) for name in expected} == expected
    assert f"programs.py:{bad.line}" in str(bad)


@pytest.mark.parametrize("make", programs.HEALTHY, ids=lambda make: make.__name__)
def test_a_healthy_program_is_not_blamed_and_keeps_its_bits(make):
    function, args = make()
    result, trace = ol.tracer.trace(function, level=7)(*args)
    assert trace.first_bad is None
    # The traced call may have consumed its arguments, so they are made again.
    expected = jax.jit(function)(*make()[1])
    for traced, plain in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(unwrap_prng_key(traced), unwrap_prng_key(plain), strict=True)


@pytest.mark.parametrize(
    ("function", "primitive"), [(lambda v: v * 1e30, "mul"), (lambda v: v / 1e-30, "div")]
)
def test_an_overflow_by_a_constant_is_blamed(function, primitive):
    traced = ol.tracer.trace(function)
    assert traced(np.float32([1, 1e20]))[1].first_bad.primitive == primitive
    assert traced(np.full(1000, 3e8, np.float32))[1].first_bad is None
