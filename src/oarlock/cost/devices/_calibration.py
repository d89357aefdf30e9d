"""Finds the local device's price for each resource, by timing small functions.

The estimator says how much of each resource a probe uses, and a run says how long it takes. The
prices are those under which the estimates best match the runs.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares  # type: ignore[import-untyped]

from oarlock.cost._hardware import Hardware
from oarlock.cost._resources import PRODUCTS, STREAMED
from oarlock.cost.devices._probes import Probe, bandwidth_probe, cpu_probes, matmul_probe
from oarlock.cost.estimator import Runner, Traced, analyse
from oarlock.cost.rates import unit_seconds

#: The weight of a penalty that keeps the prices near their nominal ratios. It decides those prices
#: that the timings hardly determine.
_REGULARISATION = 0.15
#: A timing whose logarithm is off by more than this counts for less, since something else may have
#: disturbed it.
_OUTLIER_SCALE = 0.2
_ROUNDS = 5
_RUNS_PER_ROUND = 2


class Timing(NamedTuple):
    """What a probe uses of each resource, and how long it takes."""

    usage: Mapping[str, float]
    seconds: float


def calibrate(hardware: Hardware) -> dict[str, float]:
    """Seconds for a unit of each resource on the local device, starting from `hardware`'s."""
    if hardware.platform == "cpu":
        return fit_prices(hardware, _time_probes(hardware, cpu_probes()))
    # An accelerator overlaps its work, so a probe gives only the price of what bounds it.
    matmul, stream = _time_probes(hardware, [matmul_probe(), bandwidth_probe()])
    flop_s = matmul.seconds / matmul.usage["matmul"]
    byte_s = stream.seconds / stream.usage["memory"]
    return dict.fromkeys(PRODUCTS, flop_s) | dict.fromkeys(STREAMED, byte_s)


def fit_prices(hardware: Hardware, timings: Iterable[Timing]) -> dict[str, float]:
    """Scales each of the nominal prices so as to minimise the relative errors of the estimates."""
    nominal = unit_seconds(hardware)
    # [probes, resources]: the part of a probe's true time that each nominal price accounts for.
    parts = np.array(
        [
            [usage.get(resource, 0) * price / seconds for resource, price in nominal.items()]
            for usage, seconds in timings
        ]
    )

    def residuals(log_factors: NDArray[np.float64]) -> NDArray[np.float64]:
        errors = np.log(parts @ np.exp(log_factors))
        penalties = _REGULARISATION * (log_factors - log_factors.mean())
        return np.concatenate([errors, penalties])

    fit = least_squares(residuals, np.zeros(len(nominal)), loss="soft_l1", f_scale=_OUTLIER_SCALE)
    factors = np.exp(fit.x)
    return {
        resource: price * float(factor)
        for (resource, price), factor in zip(nominal.items(), factors, strict=True)
    }


def _time_probes(hardware: Hardware, probes: Iterable[Probe]) -> list[Timing]:
    """The median time of each. They take turns, so that a busy moment hits all of them alike."""
    usages = []
    runners = []
    for function, args in probes:
        result = jax.tree.leaves(jax.eval_shape(function, *args))[0]
        can_overwrite = (result.shape, result.dtype) == (args[0].shape, args[0].dtype)
        traced = Traced(function, args, donate_argnums=[0] if can_overwrite else [])
        usages.append(analyse(traced, hardware).usage)
        runners.append(Runner(traced, jax.device_put(args)))
    # [rounds, probes, runs]
    seconds = [[runner.seconds(_RUNS_PER_ROUND) for runner in runners] for _ in range(_ROUNDS)]
    medians = np.median(seconds, axis=(0, 2))
    return [Timing(usage, median) for usage, median in zip(usages, medians, strict=True)]
