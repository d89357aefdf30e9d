"""One Adagrad step, beside FBGEMM and beside tables a tenth the size. Run by `make benchmark`."""

import argparse
import dataclasses
import os
import pickle
import subprocess
from pathlib import Path

from ours import Oarlock
from timing import Timed, check_same_update, median_ms
from workloads import WORKLOADS, Workload


class Peer:
    """A `Timed` FBGEMM in another process."""

    def __init__(self, python: str, workload: Workload, huge_pages: bool):
        self.process = subprocess.Popen(
            [python, str(Path(__file__).with_name("peer.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"THP_MEM_ALLOC_ENABLE": str(int(huge_pages))},
        )
        pickle.dump(workload, self.process.stdin)

    def _ask(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def run(self, steps):
        return self._ask("run", steps)

    def rows(self, table, ids):
        return self._ask("rows", table, ids)

    def close(self):
        self.process.communicate(pickle.dumps(None))


def compare(name: str, workload: Workload, peer_python: str) -> None:
    tenth = dataclasses.replace(workload, rows=workload.rows // 10)
    ours = Timed(Oarlock(workload, kernels="native"), workload)
    peers = {
        "FBGEMM": Peer(peer_python, workload, huge_pages=False),
        "FBGEMM, huge pages": Peer(peer_python, workload, huge_pages=True),
    }
    try:
        difference = check_same_update(workload, ours, peers["FBGEMM"])
        small = Timed(Oarlock(tenth, kernels="native"), tenth)
        ms = median_ms({"Oarlock": ours, **peers, "Oarlock, a tenth of the rows": small})
    finally:
        for peer in peers.values():
            peer.close()
    print(f"{name}: the updates agree within {difference:.1e}")
    for side, value in ms.items():
        print(f"  {side:30} {value:7.1f} ms")
    print(f"  speed-up over the faster FBGEMM: {min(ms[p] for p in peers) / ms['Oarlock']:.2f}x")
    print(f"  full size over a tenth: {ms['Oarlock'] / ms['Oarlock, a tenth of the rows']:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python that has torch and fbgemm-gpu-cpu")
    arguments = parser.parse_args()
    for item in WORKLOADS.items():
        compare(*item, arguments.peer_python)
