import numpy as np
import pytest
from jax.sharding import Mesh


@pytest.fixture
def devices(backend):
    if len(backend.devices) < 8:
        pytest.skip("needs 8 devices")
    return backend.devices[:8]


@pytest.fixture
def mesh(devices):
    return Mesh(devices[:4], "replica")


@pytest.fixture
def two_cores_each(devices):
    return Mesh(np.reshape(devices, (4, 2)), ("replica", "core"))
