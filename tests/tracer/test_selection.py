"""Which tensors are traced, the reasons that the report gives, and the options that are refused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from oarlock.tracer import trace
from tests.tracer.programs import X


def layers(x, flag):
    with jax.named_scope("first"):
        y = jnp.exp(x).reshape(2, 2) + 1
    jnp.cos(y)
    with jax.named_scope("second"):
        return lax.select(flag, -y, y)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "x first/exp.2 first/add.4 second/neg.6 second/select_n.7"),
        ({"level": 1}, "first/exp.2 second/select_n.7"),
        ({"level": 0, "include": "first"}, "first/exp.2 first/reshape.3 first/add.4"),
        (
            {"level": 1, "include_primitives": "re.*", "exclude": "^first"},
            "first/reshape.3 second/select_n.7",
        ),
        ({"op_range": (2, 6), "exclude_primitives": "add"}, "first/exp.2 second/neg.6"),
    ],
)
def test_selection(options, expected):
    assert list(trace(layers, blame=False, **options)(X, np.True_)[1].stats) == expected.split()


def test_the_report_gives_a_reason_for_each_tensor():
    found = trace(layers, exclude="neg", op_range=(1, 9))(X, np.True_)[1]
    assert {t.primitive + t.name * (t.op < 2): t.reason for t in found.tensors} == {
        "argumentx": "outside op_range",
        "argumentflag": "not numbers",
        "exp": "its level is 1",
        "reshape": "its level, 6, is above 3",
        "add": "its level is 3",
        "cos": "no result depends on it",
        "neg": "excluded",
        "select_n": "its level is 1",
    }
    assert re.search(
        r"first/add.4 +float32\[2, 2\] +test_selection.py:\d+ +yes .* 5 6 7\n", found.report()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "nan"}, "'nan-inf', 'norm', 'max-abs', 'summary'"),
        ({"mode": "summary", "statistics": ["var"]}, "'mean', 'variance'"),
        ({"mode": "summary", "statistics": "mean"}, "a list of some of norm"),
        ({"statistics": ["mean"]}, 'needs mode="summary"'),
        ({"include": "third"}, "'first/exp.2'"),
        ({"exclude": "("}, "not a valid regular expression"),
        ({"include": ["a"]}, r"such as \"a\|b\""),
        ({"exclude_primitives": "ex"}, "add, argument, cos, exp"),
        ({"level": 8}, "between 0 and 7"),
        ({"op_range": (5, 2)}, "between 5 and"),
        ({"threshold": np.nan}, "at least 0"),
    ],
)
def test_refusals_name_the_valid_choices(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trace(layers, **options)(X, np.True_)
