"""The command on the flights table: time and AUC by seed and by layout, and then serving.

python -m benchmarks.flights FOLDER    # with flights.train.csv.gz and flights.test.csv.gz
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv

import oarlock as ol
from tests import hosts
from tests.processes import finished, run, started

DATA = Path(sys.argv[1]).absolute()
TEST = DATA / "flights.test.csv.gz"


def auc(folder: Path, model: str) -> float:
    return json.loads(run("evaluate", model, TEST, "--json", cwd=folder)[0])["auc"]


def train(folder: Path, name: str, *flags: str, prefixes=((),)) -> None:
    command = "train", DATA / "flights.train.csv.gz", "--label=late", "--split=random"
    command += "--out", name, *flags
    start = time.perf_counter()
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                started(*command, *[f"--rank={rank}"] * bool(prefix), cwd=folder, prefix=prefix)
            )
            for rank, prefix in enumerate(prefixes)
        ]
        for process in processes:
            finished(process)
    print(f"{name}: {time.perf_counter() - start:.0f} s, AUC {auc(folder, name):.5f}", flush=True)


def serve(folder: Path, name: str, *flags: str) -> None:
    run("export", "seed 0", "--out", name, *flags, cwd=folder)
    model, table = ol.serving.load(folder / name), pyarrow.csv.read_csv(TEST)
    times = []
    for row in table.cast(pyarrow.schema((c, "string") for c in table.column_names))[
        :3000
    ].to_pylist():
        start = time.perf_counter()
        model.predict(row)
        times.append(time.perf_counter() - start)
    p50, p99 = 1000 * np.percentile(times, [50, 99])
    print(f"{name}: AUC {auc(folder, name):.5f}; one row in {p50:.2f} ms (p50), {p99:.2f} (p99)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed in range(3):
            train(folder, f"seed {seed}", f"--seed={seed}")
        train(folder, "2 devices", "--devices=2")
        train(folder, "2 processes", "--processes=2")
        if reason := hosts.obstacle():
            print(f"2 hosts: {reason}")
        else:
            with hosts.two_hosts() as prefixes:
                job = "--processes=2", f"--coordinator={hosts.ADDRESSES[0]}:7000"
                train(folder, "2 hosts", *job, prefixes=prefixes)
        serve(folder, "export")
        serve(folder, "int8 export", "--int8")
