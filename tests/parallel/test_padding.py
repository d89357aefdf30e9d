"""Padded arrays, and the reductions that leave the padding out."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from oarlock import parallel

pytestmark = pytest.mark.backends("cpu_multi")


X = np.arange(32, dtype=np.float32).reshape(8, 4)


def test_sums_and_means_ignore_padding(mesh):
    arrays = [X[:n] + 1 for n in (1, 5, 0, 3)]
    padded = parallel.pad(arrays, power_of_two=True)
    assert padded[0].values.shape == (8, 4)
    assert parallel.pad(arrays, (6, None))[0].values.shape == (6, 4)

    def function(x):
        return x.mean(0), jnp.sum(jnp.cos(x.values), where=x.mask)

    results = parallel.replicate(function, mesh)([[x] for x in padded])
    for array, (mean, cosines) in zip(arrays, results, strict=True):
        assert_allclose(mean, array.sum(0) / max(len(array), 1))
        assert_allclose(cosines, np.cos(array).sum(), atol=1e-5)
