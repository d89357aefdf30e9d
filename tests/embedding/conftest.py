import jax
import numpy as np
import pytest

import oarlock as ol


@pytest.fixture
def single(kernels):
    """Makes an embedding of one feature "x" on one table "t" with given weights, and its state."""

    def make(weights, optimizer=None, table=None, **feature):
        spec = ol.Table("t", *np.shape(weights), optimizer, **(table or {}))
        embedding = ol.Embedding({"x": ol.Feature(spec, **feature)}, kernels=kernels)
        return embedding, embedding.init(jax.random.key(0), weights={"t": weights})

    return make
