"""Finds a device's price for each resource, by timing small functions."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.optimize import least_squares  # type: ignore[import-untyped]

from oarlock.cost._measure import Runner
from oarlock.cost.devices import Hardware
from oarlock.cost.estimator import Traced, analyse
from oarlock.cost.rates import PRODUCTS, unit_seconds

#: How strongly the prices keep their nominal ratios, for those that the timings hardly determine.
_PULL = 0.15


def calibrate(base: Hardware) -> dict[str, float]:
    """The prices under which the model best gives the timings."""
    if base.platform != "cpu":
        return _peak_rates(base)
    return fitted(base, _timed(base, _probes()))


def fitted(base: Hardware, timings: Iterable[tuple[Any, float]]) -> dict[str, float]:
    nominal = unit_seconds(base)
    rows = np.array([[used[k] * price / s for k, price in nominal.items()] for used, s in timings])

    def errors(logs: Any) -> Any:
        return np.r_[np.log(rows @ np.exp(logs)), _PULL * (logs - logs.mean())]

    # A timing that something else has disturbed must not count for much.
    factors = np.exp(least_squares(errors, np.zeros(len(nominal)), loss="soft_l1", f_scale=0.2).x)
    return {k: price * float(f) for (k, price), f in zip(nominal.items(), factors, strict=True)}


def _peak_rates(base: Hardware) -> dict[str, float]:
    """An accelerator overlaps its work, so each probe gives just the price of what bounds it."""
    square = np.full((4096, 4096), 1 / 4096, np.float32)
    probes = [
        (lambda x, w: _repeated(lambda x: x @ w, x), square, square),
        (lambda x: _repeated(jnp.negative, x), np.tile(square, (4, 1))),
    ]
    (product, product_s), (stream, stream_s) = _timed(base, probes)
    prices = dict.fromkeys(PRODUCTS, product_s / product["matmul"])
    return prices | dict.fromkeys(("memory", "operands", "packed"), stream_s / stream["memory"])


def _timed(base: Hardware, probes: Iterable[tuple[Any, ...]]) -> list[tuple[Any, float]]:
    """What each uses, and its time. They take turns, so that a busy moment hits all alike."""
    usages, runners = [], []
    for function, *args in probes:
        result = jax.tree.leaves(jax.eval_shape(function, *args))[0]
        overwrites = (result.shape, result.dtype) == (args[0].shape, args[0].dtype)
        traced = Traced(function, args, [0] if overwrites else [])
        usages.append(analyse(traced, base)[1])
        runners.append(Runner(traced, jax.device_put(args)))
    turns = [[runner.seconds(2) for runner in runners] for _ in range(5)]
    return list(zip(usages, np.median(turns, (0, 2)), strict=True))


def _repeated(function: Callable[[Any], Any], x: Any, times: int = 8) -> Any:
    return lax.fori_loop(0, times, lambda _, x: function(x), x)


def _probes() -> Iterator[tuple[Any, ...]]:
    """Each is a function and its arguments. Most take a few milliseconds."""
    yield from _products()
    yield from _loops()
    yield from _indexing()


def _products() -> Iterator[tuple[Any, ...]]:
    def layer(x: Any, w: Any, g: Any) -> Any:
        # Three at once, as in a training step, so that they share the threads as they do there.
        y, backward = jax.vjp(jnp.matmul, x, w)
        return y, backward(g)

    for *b, m, k, n in (
        (720, 608, 544),
        (7000, 112, 144),
        (56, 1120, 1376),
        (176, 208, 176),
        (36, 112, 80, 112),
        (900, 18, 40, 18),
    ):
        yield layer, _values(*b, m, k), _values(*b, k, n), _values(*b, m, n)
    yield jnp.matmul, _values(1800, 496), _values(496, 576)
    yield functools.partial(jnp.einsum, "bik,bjk->bij"), *[_values(1200, 14, 56)] * 2
    for side, channels, features, stride in ((34, 6, 16, 1), (26, 16, 48, 2), (10, 80, 112, 1)):

        def network(x: Any, first: Any, second: Any, stride: int = stride) -> Any:
            layout: Any = {"padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
            x = jax.nn.relu(lax.conv_general_dilated(x, first, (1, 1), **layout))
            return lax.conv_general_dilated(x, second, (stride, stride), **layout)

        # Whole passes, since one narrow convolution leaves cores idle that the next would use.
        kernels = _values(3, 3, channels, features), _values(3, 3, features, features)
        gradient = jax.grad(lambda *args, f=network: jnp.square(f(*args)).sum(), (1, 2))
        yield network, _values(10, side, side, channels), *kernels
        yield gradient, _values(10, side, side, channels), *kernels


def _loops() -> Iterator[tuple[Any, ...]]:
    near, medium, far = _values(500, 400), _values(1500, 1000), _values(3000, 1500)
    yield (lambda x: _repeated(jnp.sin, x, 200)), _values(4)
    yield (lambda x: x + 1), _values(4)
    yield (lambda x, y, z: _repeated(lambda x: x * y - z, x, 40)), near, near, near
    yield (lambda x, y, z: x * y - z), far, far, far
    yield (lambda x: functools.reduce(lambda y, c: jnp.maximum(y * x, 0.1) + c, range(12), x)), far
    yield (lambda x: _repeated(lambda x: jnp.tanh(x) + jnp.exp(-x), x)), near
    yield (lambda x: _repeated(lambda x: x / (jnp.sqrt(x) + 1), x)), near
    yield (lambda x: _repeated(lambda x: x - x.mean(1, keepdims=True), x)), near
    yield (lambda x: x.sum(0)), medium
    # Their memory is mapped afresh for each call, and first touched by all threads or by one.
    yield (lambda x, w: jnp.tanh(x @ w) @ w.T), _values(14_000, 16), _values(16, 640)
    yield (lambda x, y: jnp.stack([x, y] * 22, 1)), near, near
    for start, combine in ((0.0, lax.add), (-np.inf, lax.max)):

        def pooled(x: Any, start: float = start, combine: Any = combine) -> Any:
            return lax.reduce_window(x, start, combine, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

        yield pooled, _values(20, 36, 36, 56)
        yield (lambda x, f=pooled: jax.vjp(f, x)[1](x[:, :18, :18])[0]), _values(10, 36, 36, 28)
    yield jnp.transpose, medium
    yield (lambda x: x.transpose(3, 1, 2, 0)), _values(20, 30, 30, 48)
    yield (lambda x: x.transpose(0, 2, 1, 3)), _values(30, 100, 10, 50)


def _indexing() -> Iterator[tuple[Any, ...]]:
    def ids(count: int, rows: int) -> Any:
        return np.random.default_rng(0).integers(rows, size=count, dtype=np.int32)

    yield jnp.cumsum, ids(200_000, 10)
    yield (lambda x: jnp.argsort(x)[1:]), ids(15_000, 10**6)
    small, table = _values(500, 56), _values(600_000, 20)
    for array, count in ((small, 40_000), (_values(2000), 600_000), (table, 50_000)):
        at = ids(count, len(array))
        yield (lambda x, at: x.at[at].get(mode="clip")), array, at
        yield (lambda x, at, rows: x.at[at].add(rows)), array, at, _values(count, *array.shape[1:])


def _values(*shape: int) -> Any:
    return np.resize(np.linspace(0.5, 1.5, 9973, dtype=np.float32), shape)
