"""The small functions that calibration times. Most take a few milliseconds.

Between them, the probes for a CPU use every resource. After a change here, raise `_VERSION` in
`_local`, so that saved calibrations are made again.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from oarlock._base.types import HostArray

_Pooling = Callable[[jax.Array], jax.Array]


class Probe(NamedTuple):
    """A function, and the arguments to time it on."""

    function: Callable[..., object]
    args: list[HostArray]


def matmul_probe() -> Probe:
    """Work that only an accelerator's matrix units bound."""
    square = np.full((4096, 4096), 1 / 4096, np.float32)
    return Probe(lambda x, w: _repeat(lambda x: x @ w, x), [square, square])


def bandwidth_probe() -> Probe:
    """Work that only an accelerator's memory bounds."""
    return Probe(lambda x: _repeat(jnp.negative, x), [np.full((16384, 4096), 1 / 4096, np.float32)])


def cpu_probes() -> Iterator[Probe]:
    """All of the probes for a CPU."""
    yield from _products()
    yield from _convolutions()
    yield from _loops()
    yield from _pooling()
    yield from _transposes()
    yield from _indexing()


def _products() -> Iterator[Probe]:
    def layer(x: jax.Array, w: jax.Array, grads: jax.Array) -> object:
        # Three products at once, so that they share the threads as they do in a training step.
        y, backward = jax.vjp(jnp.matmul, x, w)
        return y, backward(grads)

    for *batch, m, k, n in (
        (720, 608, 544),
        (7000, 112, 144),
        (56, 1120, 1376),
        (176, 208, 176),
        (36, 112, 80, 112),
        (900, 18, 40, 18),
    ):
        yield Probe(layer, [_floats(*batch, m, k), _floats(*batch, k, n), _floats(*batch, m, n)])
    yield Probe(jnp.matmul, [_floats(1800, 496), _floats(496, 576)])
    vectors = _floats(1200, 14, 56)
    yield Probe(functools.partial(jnp.einsum, "bik,bjk->bij"), [vectors, vectors])


def _convolutions() -> Iterator[Probe]:
    """Whole passes, since one narrow convolution leaves cores idle that the next would use."""

    def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, kernel, (stride, stride), "SAME", dimension_numbers=layout
        )

    def network(stride: int, x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
        return convolve(jax.nn.relu(convolve(x, first, 1)), second, stride)

    def loss(stride: int, x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.square(network(stride, x, first, second)).sum()

    for side, channels, features, stride in ((34, 6, 16, 1), (26, 16, 48, 2), (10, 80, 112, 1)):
        args = [
            _floats(10, side, side, channels),
            _floats(3, 3, channels, features),
            _floats(3, 3, features, features),
        ]
        yield Probe(functools.partial(network, stride), args)
        yield Probe(jax.grad(functools.partial(loss, stride), argnums=(1, 2)), args)


def _loops() -> Iterator[Probe]:
    """Elementwise work and reductions, on arrays that do and do not fit in the cache."""
    tiny = _floats(4)
    cached = _floats(500, 400)
    large = _floats(3000, 1500)

    def long_chain(x: jax.Array) -> jax.Array:
        y = x
        for term in range(12):
            y = jnp.maximum(y * x, 0.1) + term
        return y

    # These two take no more than the fixed costs of kernels and of a call.
    yield Probe(lambda x: _repeat(jnp.sin, x, 200), [tiny])
    yield Probe(lambda x: x + 1, [tiny])
    yield Probe(lambda x, y, z: _repeat(lambda x: x * y - z, x, 40), [cached, cached, cached])
    yield Probe(lambda x, y, z: x * y - z, [large, large, large])
    yield Probe(long_chain, [large])
    yield Probe(lambda x: _repeat(lambda x: jnp.tanh(x) + jnp.exp(-x), x), [cached])
    yield Probe(lambda x: _repeat(lambda x: x / (jnp.sqrt(x) + 1), x), [cached])
    yield Probe(lambda x: _repeat(lambda x: x - x.mean(1, keepdims=True), x), [cached])
    yield Probe(lambda x: x.sum(0), [_floats(1500, 1000)])
    # The memory of these two is mapped afresh for each call. All threads touch it first, or one.
    yield Probe(lambda x, w: jnp.tanh(x @ w) @ w.T, [_floats(14_000, 16), _floats(16, 640)])
    yield Probe(lambda x, y: jnp.stack([x, y] * 22, 1), [cached, cached])


def _pooling() -> Iterator[Probe]:
    window = (1, 2, 2, 1)

    def sum_pool(x: jax.Array) -> jax.Array:
        return lax.reduce_window(x, 0.0, lax.add, window, window, "VALID")

    def max_pool(x: jax.Array) -> jax.Array:
        return lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")

    def gradient(pool: _Pooling, x: jax.Array) -> jax.Array:
        _, backward = jax.vjp(pool, x)
        return backward(x[:, :18, :18])[0]

    for pool in (sum_pool, max_pool):
        yield Probe(pool, [_floats(20, 36, 36, 56)])
        yield Probe(functools.partial(gradient, pool), [_floats(10, 36, 36, 28)])


def _transposes() -> Iterator[Probe]:
    yield Probe(jnp.transpose, [_floats(1500, 1000)])
    yield Probe(lambda x: x.transpose(3, 1, 2, 0), [_floats(20, 30, 30, 48)])
    yield Probe(lambda x: x.transpose(0, 2, 1, 3), [_floats(30, 100, 10, 50)])


def _indexing() -> Iterator[Probe]:
    yield Probe(jnp.cumsum, [_ids(200_000, below=10)])
    yield Probe(lambda x: jnp.argsort(x)[1:], [_ids(15_000, below=10**6)])
    # Rows in the cache, single elements, and rows of a table that is larger than the cache.
    for shape, count in (((500, 56), 40_000), ((2000,), 600_000), ((600_000, 20), 50_000)):
        table = _floats(*shape)
        ids = _ids(count, below=len(table))
        updates = _floats(count, *shape[1:])
        yield Probe(lambda x, ids: x.at[ids].get(mode="clip"), [table, ids])
        yield Probe(lambda x, ids, updates: x.at[ids].add(updates), [table, ids, updates])


def _repeat(function: Callable[[jax.Array], jax.Array], x: jax.Array, times: int = 8) -> jax.Array:
    return lax.fori_loop(0, times, lambda _, x: function(x), x)


def _floats(*shape: int) -> NDArray[np.float32]:
    """An array of varied numbers near 1, which is quicker to make than a random one."""
    return np.resize(np.linspace(0.5, 1.5, 9973, dtype=np.float32), shape)


def _ids(count: int, below: int) -> NDArray[np.int32]:
    return np.random.default_rng(0).integers(below, size=count, dtype=np.int32)
