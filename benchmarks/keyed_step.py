"""A step on tables with keys, beside the plain step and TorchRec's managed collisions.

Every side starts empty and takes the same batches. A "roomy" table has a row for every id, and a
"crowded" one for a tenth of them, so that it is full and evicts at every step.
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

#: TorchRec admits and evicts only every so many steps, where Oarlock does at each.
PEER_INTERVAL = 10


class Keyed(Oarlock):
    def __init__(self, workload: Workload):
        self.workload = workload
        sized = dataclasses.replace(workload, rows=workload.capacity)
        self.embedding = embedding_for(sized, keys=ol.Keys())
        self.state = self.embedding.init(jax.random.key(0))
        self.compiled = step_for(self.embedding)

    def inputs(self, batch):
        return inputs_for(self.workload, as_keys(batch))

    def counts(self):
        return self.embedding.key_counts(self.state, "t00")


def compare(workload: Workload, peer_python: str | None, warm_up: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:

        def start(*side, **environment):
            return stack.enter_context(Remote(*side, **environment))

        sides = {"plain": start(sys.executable, "ours", "Oarlock", workload)}
        for case, capacity in {"roomy": workload.rows, "crowded": workload.rows // 10}.items():
            sized = dataclasses.replace(workload, capacity=capacity)
            sides[f"keyed, {case}"] = start(sys.executable, "keyed_step", "Keyed", sized)
            if peer_python:
                settings = {"EVICTION_INTERVAL": str(PEER_INTERVAL), "THP_MEM_ALLOC_ENABLE": "1"}
                peer = (peer_python, "peer", "ManagedCollisions", sized)
                sides[f"TorchRec, {case}"] = start(*peer, **settings)
        for name, side in sides.items():
            side.run(PEER_INTERVAL if "TorchRec" in name else warm_up)
        before = {name: side.counts() for name, side in sides.items() if "keyed" in name}
        times = {name: [] for name in sides}
        for _ in range(rounds):
            for name, side in sides.items():
                # A round's mean has the peer's one slow step in it.
                times[name].append(1000 * np.mean(side.run(PEER_INTERVAL)))
        ms = {name: np.median(values) for name, values in times.items()}
        for name, value in ms.items():
            line = f"  {name:18} {value:7.1f} ms  {value / ms['plain']:5.2f}x the plain step"
            if name in before:
                since = {key: n - before[name][key] for key, n in sides[name].counts().items()}
                shares = (
                    f"{key} {since[key] / since['sightings']:.0%}" for key in list(since)[2:5]
                )
                line += f"; {', '.join(shares)}"
            elif "TorchRec" in name:
                line += f", {value / ms[name.replace('TorchRec', 'keyed')]:.1f}x the keyed one"
            print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", nargs="?", help="a Python that has torchrec")
    parser.add_argument("--workload", choices=WORKLOADS)
    parser.add_argument("--warm-up", type=int, default=60, help="steps before the timed ones")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    for name, workload in WORKLOADS.items():
        if arguments.workload in (None, name):
            print(name)
            compare(workload, arguments.peer_python, arguments.warm_up, arguments.rounds)
