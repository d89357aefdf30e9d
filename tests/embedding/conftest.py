import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import oarlock as ol


@pytest.fixture
def single(kernels):
    """Makes an embedding of one feature "x" on one table "t" with given weights, and its state."""

    def make(weights, optimizer=None, table=None, **feature):
        spec = ol.Table("t", *np.shape(weights), optimizer, **(table or {}))
        embedding = ol.Embedding({"x": ol.Feature(spec, **feature)}, kernels=kernels)
        return embedding, embedding.init(jax.random.key(0), weights={"t": weights})

    return make


@pytest.fixture
def mesh_of(backend):
    """Makes a mesh of the device under test, or skips the test if there are too few."""

    def make(*shape, kind=AxisType.Auto):
        if len(backend.devices) < np.prod(shape):
            pytest.skip(f"needs {np.prod(shape)} devices")
        devices = np.reshape(backend.devices[: np.prod(shape)], shape)
        return Mesh(devices, ("data", "model")[-len(shape) :], axis_types=(kind,) * len(shape))

    return make
