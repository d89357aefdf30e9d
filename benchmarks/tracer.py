"""What the trainer's finite check and the tracer cost: python benchmarks/tracer.py dlrm check

The sides take turns on one state, a step each, so that the machine's noise falls on all alike.
A ratio is the median over the turns.
"""

import argparse
import functools
import itertools
import time
from unittest import mock

import jax
import models
import numpy as np
from workloads import Workload

import oarlock as ol
from oarlock.training import _steps

MODELS = {
    "dlrm": models.dlrm,
    "transformer": models.transformer,
    "tiny": functools.partial(models.dlrm, Workload(3, 1000, 8, 64, 1)),
}
TRACINGS = {
    "results only": {"level": 0},
    "nan-inf": {},
    "nan-inf, every operation": {"level": 7},
    "norm, every operation": {"mode": "norm", "level": 7},
    "summary": {"mode": "summary"},
}


def compare(sides, state, batches, turns):
    """Times functions from a state and a batch to the next state. The first is the baseline."""
    times = {name: [] for name in sides}
    rng = np.random.default_rng(0)
    for batch in itertools.islice(itertools.cycle(batches), turns + 2):
        for name in rng.permutation(list(sides)):
            start = time.perf_counter()
            state = jax.block_until_ready(sides[name](state, batch))
            times[name].append(time.perf_counter() - start)
    baseline = np.array(next(iter(times.values()))[2:])
    for name, (first, _, *later) in times.items():
        low, ratio, high = np.quantile(later / baseline, [0.25, 0.5, 0.75])
        print(
            f"{name:26}{1000 * np.median(later):7.1f} ms  {ratio:.3f}x "
            f"(quartiles {low:.2f}-{high:.2f})  first call {first:.1f} s"
        )


def check(model, turns):
    """The trainer's own device loop, with and without its check and the branch on it."""
    trainer = ol.Trainer(model.loss, model.params, model.optimizer, embedding=model.embedding)
    with trainer._run.feeder.prefetched(itertools.islice(model.batches(), 8)) as infeed:
        batches = list(infeed)

    def compiled():
        jax.clear_caches()
        loop = trainer._run.steps.train.lower(
            trainer._run.state, batches[:2], np.int32(1), _steps.Variant()
        ).compile()
        return lambda state, batch: loop(state, [batch, batch], np.int32(1))[0]

    with mock.patch.object(_steps, "_is_finite", lambda *_: np.True_):
        unchecked = compiled()
    compare(
        {"without the check": unchecked, "with it": compiled()}, trainer._run.state, batches, turns
    )


def tracing(model, turns, names):
    step = jax.jit(model.step, donate_argnums=0)
    sides = {"untraced": lambda state, batch: step(state, batch)[0]}
    for name in names:
        traced = ol.tracer.trace(step, **TRACINGS[name])
        sides[name] = lambda state, batch, traced=traced: traced(state, batch)[0][0]
    batches = [model.prepare(batch) for batch in itertools.islice(model.batches(), 8)]
    compare(sides, model.init(), batches, turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("what", choices=["check", "tracing"])
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--only", nargs="+", choices=TRACINGS, default=list(TRACINGS))
    args = parser.parse_args()
    if args.what == "check":
        check(MODELS[args.model](), args.turns)
    else:
        tracing(MODELS[args.model](), args.turns, args.only)
