"""A step on tables with keys, beside the plain step and TorchRec's managed collisions.

All sides take the same batches. A "settled" table has seen every id before, as a plain one knows
them all. A "filling" one starts empty. A "crowded" one has rows for a tenth of the ids, so it is
full and evicts at every step.
"""

import argparse
import contextlib
import dataclasses
import sys

import jax
import numpy as np
from ours import Oarlock, embedding_for, inputs_for, step_for
from timing import Remote
from workloads import WORKLOADS, Workload, as_keys

import oarlock as ol

#: By case, the rows of a table for each id.
CASES = {"settled": 4 / 3, "filling": 4 / 3, "crowded": 1 / 10}
#: TorchRec admits and evicts only every so many steps, where Oarlock does at each.
PEER_INTERVAL = 10
WARM_UP_STEPS = 40


class Keyed(Oarlock):
    """Without a capacity it is the plain step."""

    def __init__(self, workload: Workload):
        self.workload = workload
        sized = dataclasses.replace(workload, rows=workload.capacity or workload.rows)
        self.embedding = embedding_for(sized, keys=ol.Keys() if workload.capacity else None)
        self.state = self.embedding.init(jax.random.key(0))
        self.compiled = step_for(self.embedding)

    def inputs(self, batch):
        return inputs_for(self.workload, as_keys(batch) if self.workload.capacity else batch)

    def counts(self):
        return self.embedding.key_counts(self.state, "t00")


def compare(plain: Remote, workload: Workload, case: str, peer_python: str | None, rounds: int):
    sized = dataclasses.replace(workload, capacity=int(CASES[case] * workload.rows))
    with contextlib.ExitStack() as stack:
        sides = {"keyed": stack.enter_context(Remote(sys.executable, "keyed_step", "Keyed", sized))}
        if peer_python:
            settings = {"EVICTION_INTERVAL": str(PEER_INTERVAL), "THP_MEM_ALLOC_ENABLE": "1"}
            peer = Remote(peer_python, "peer", "ManagedCollisions", sized, **settings)
            sides["TorchRec"] = stack.enter_context(peer)
        for side in sides.values():
            if case == "settled":
                side.see_every_id()
            side.run(PEER_INTERVAL if case == "settled" else WARM_UP_STEPS)
        before = sides["keyed"].counts()
        sides["plain"] = plain
        times = {name: [] for name in sides}
        for _ in range(rounds):
            for name, side in sides.items():
                # A round's mean has the peer's one slow step in it.
                times[name].append(1000 * np.mean(side.run(PEER_INTERVAL)))
        since = {name: count - before[name] for name, count in sides["keyed"].counts().items()}
    ms = {name: np.median(values) for name, values in times.items()}
    line = f"  {case}, {since['admissions'] / since['sightings']:.0%} of ids admitted: "
    line += f"{ms['keyed']:.1f} ms, {ms['keyed'] / ms['plain']:.2f}x the plain {ms['plain']:.1f}"
    if peer_python:
        line += f"; TorchRec {ms['TorchRec']:.0f} ms, {ms['TorchRec'] / ms['keyed']:.1f}x ours"
    print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", nargs="?", help="a Python that has torchrec")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        print(name)
        with Remote(sys.executable, "keyed_step", "Keyed", WORKLOADS[name]) as plain:
            plain.run(PEER_INTERVAL)
            for case in arguments.cases:
                compare(plain, WORKLOADS[name], case, arguments.peer_python, arguments.rounds)
