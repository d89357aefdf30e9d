"""Breaks `oarlock train` at a seeded moment, and lets it finish."""

import json
import signal
import time

import numpy as np
import psutil

from oarlock.storage.checkpoints import Checkpoint, Series
from tests.cli.clicks import write_clicks
from tests.processes import finished, run, started, wait_until, working_in

#: By kind of fault, the number of processes.
KINDS = {"SIGKILL": 1, "SIGTERM": 1, "mid-save": 1, "one of two": 2, "SIGTERM to one of two": 2}
EVERY = 7


def command(folder, processes):
    folder.mkdir()
    write_clicks(folder / "train.csv", 2520, seed=0)
    flags = ["--epochs=3", "--batch-size=63", f"--checkpoint-every={EVERY}"]
    flags += ["--processes=2"] * (processes > 1)
    return "train", "train.csv", "--label=clicked", "--out=run", *flags


def outcome(folder):
    """The last checkpoint's bytes and progress, and every validation."""
    series = Series(folder / "run")
    last = Checkpoint(series.at(series.steps()[-1]))
    arrays = {name: values.tobytes() for name, values in last.read(last.arrays).items()}
    return arrays, last.notes, [r for r in _records(folder) if r["split"] == "validation"]


def broken(folder, arguments, kinds, seed):
    """The outcome of one run that suffers these faults in turn."""
    rng = np.random.default_rng(seed)
    for kind in kinds:
        _break(folder, arguments, kind, rng)
    # After this fault, the supervisor has restarted the job by itself.
    if kinds[-1] != "one of two":
        run(*arguments, cwd=folder)
    return outcome(folder)


def _break(folder, arguments, kind, rng):
    reached = max((record["step"] for record in _records(folder)), default=0)
    step = reached + rng.integers(EVERY, 4 * EVERY)
    delay_s, victim = rng.uniform(0, 0.05), rng.integers(2)
    with started(*arguments, cwd=folder) as process:
        wait_until(lambda: any(record["step"] >= step for record in _records(folder)))
        if kind == "mid-save":
            _freeze_while_saving(process, folder)
        else:
            time.sleep(delay_s)
        target = process if KINDS[kind] == 1 else psutil.Process(process.pid).children()[victim]
        target.send_signal(signal.SIGTERM if kind.startswith("SIGTERM") else signal.SIGKILL)
        if kind == "one of two":
            assert f"Process {victim} was killed by signal 9 after step" in finished(process)[1]
        elif kind.startswith("SIGTERM"):
            said = finished(process, 128 + signal.SIGTERM)[1]
            assert said.startswith(
                f"Stopped by SIGTERM at step {Series(folder / 'run').steps()[-1]}."
            )
            assert said.endswith("run the same command again to resume.\n")
        else:
            finished(process, -signal.SIGKILL)
    assert not working_in(folder)


def _freeze_while_saving(process, folder):
    def is_saving():
        # A dropped checkpoint has that name too, but an older step.
        series = Series(folder / "run")
        steps = [int(path.stem) for path in series.path.glob("*.partial")]
        return max(steps, default=0) > max(series.steps(), default=0)

    while True:
        wait_until(is_saving)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        if is_saving():
            return
        process.send_signal(signal.SIGCONT)


def _records(folder):
    path = folder / "run/metrics.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []
