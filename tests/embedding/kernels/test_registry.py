"""A new back end needs only a class and an entry in the registry."""

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding import kernels
from oarlock.embedding.kernels import _registry
from oarlock.embedding.kernels.base import Availability
from oarlock.embedding.kernels.xla import XlaKernels

MARK = 12345.0


class MarkedKernels(XlaKernels):
    """The XLA kernels as a back end for GPUs, with a number that shows in a lowered lookup."""

    name = "marked"
    platform = "gpu"
    is_default = False

    def availability(self):
        return Availability(True, "for a test")

    def lookup(self, *args):
        vectors, fence = super().lookup(*args)
        return [array + MARK for array in vectors], fence


@pytest.fixture
def marked(monkeypatch):
    backend = MarkedKernels()
    monkeypatch.setattr(_registry, "BACKENDS", [backend, *_registry.BACKENDS])
    return backend


def is_marked(choice, platform):
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 3, 2)), kernels=choice)
    state = jax.eval_shape(embedding.init, jax.random.key(0))
    traced = jax.jit(embedding.lookup).trace(state, embedding.prepare(np.array([1])))
    return f"{MARK:e}" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_back_end_runs_only_where_a_program_is_lowered_for_its_platform(marked):
    assert is_marked("marked", "cuda")
    assert not is_marked("marked", "cpu")
    assert not is_marked("xla", "cuda")


def test_auto_takes_only_a_default_back_end(marked):
    assert not is_marked("auto", "cuda")
    assert kernels.describe("gpu")[0] == "xla"
    marked.is_default = True
    assert is_marked("auto", "cuda")
    assert kernels.describe("gpu") == ("marked", "for a test")


def test_an_unknown_name_is_refused_with_the_known_ones(marked):
    with pytest.raises(ValueError, match="'marked', 'native', 'cuda', 'xla'; got 'rocm'"):
        kernels.select("rocm")
