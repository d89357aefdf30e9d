"""Kills `oarlock train` and `oarlock export` 200 times, and compares what they end with.

    python -m benchmarks.faults

Each run is broken again and again at seeded moments, and the same command then goes on. Its last
checkpoints, its validations and its export must have the bits of an unbroken run's. A kill counts
only if it has struck before the command was done.
"""

import collections
import json
import shutil
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from oarlock.storage.checkpoints import Checkpoint, Series
from tests.cli import faults
from tests.processes import run, started, wait_until

#: By the number of processes, how many kills there are of each kind.
KILLS = {
    1: {"SIGKILL": 70, "SIGKILL in a save": 50, "SIGTERM": 20, "SIGKILL in an export": 40},
    2: {"SIGKILL to one of two": 14, "SIGTERM to one of two": 6},
}
EXPORT = ("export", "run", "--out=model")


def stages(folder):
    """The folders of the first stage, and of the one that also trains on the held-out rows."""
    return [folder / "run", folder / "run/final"]


def records(stage):
    try:
        lines = (stage / "metrics.jsonl").read_text().split("\n")[:-1]
    except FileNotFoundError:
        return []
    return [json.loads(line) for line in lines]


def steps_taken(folder):
    return sum(max((r["step"] for r in records(stage)), default=0) for stage in stages(folder))


def is_saving(folder):
    # A checkpoint that is being dropped is partial too, but has an older step.
    for series in map(Series, stages(folder)):
        partial = [int(path.stem) for path in series.path.glob("*.partial")]
        if max(partial, default=0) > max(series.steps(), default=0):
            return True
    return False


def freeze_when(process, condition):
    """Stops the process at a moment when the condition holds. False if it has ended first."""
    while process.poll() is None:
        if not condition():
            time.sleep(0.0005)
            continue
        process.send_signal(signal.SIGSTOP)
        status = psutil.Process(process.pid).status
        wait_until(lambda status=status: status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        if condition():
            return True
        process.send_signal(signal.SIGCONT)
    return False


def break_training(folder, command, kind, rng):
    """Returns whether the command was cut off."""
    target = steps_taken(folder) + rng.integers(1, 25)
    with started(*command, cwd=folder) as process:
        wait_until(lambda: process.poll() is not None or steps_taken(folder) >= target)
        if kind == "SIGKILL in a save":
            freeze_when(process, lambda: is_saving(folder))
        else:
            time.sleep(rng.uniform(0, 0.05))
        number = signal.SIGTERM if kind.startswith("SIGTERM") else signal.SIGKILL
        if "one of two" not in kind:
            process.send_signal(number)
        elif process.poll() is None:
            workers = psutil.Process(process.pid).children()
            workers[rng.integers(len(workers))].send_signal(number)
        _, error = process.communicate(timeout=150)
    assert process.returncode in (0, -number, 128 + number) or "killed by signal" in error, error
    return process.returncode != 0


def break_export(folder, rng):
    """Returns whether the export was cut off while it was writing."""
    marker = folder / "model/.unfinished-export"
    shutil.rmtree(folder / "model", ignore_errors=True)
    files = rng.integers(1, 4)
    with started(*EXPORT, cwd=folder) as process:
        return freeze_when(process, lambda: marker.exists() and len(names(marker.parent)) >= files)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def outcome(folder):
    found = {name: (folder / "model" / name).read_bytes() for name in names(folder / "model")}
    for stage in stages(folder):
        series = Series(stage)
        if series.steps():
            last = Checkpoint(series.at(series.steps()[-1]))
            arrays = {name: x.tobytes() for name, x in last.read(last.arrays).items()}
            validations = [r for r in records(stage) if r["split"] == "validation"]
            found[stage.name] = (arrays, last.notes, validations)
    found["hidden files"] = sorted(path.name for path in folder.rglob(".*"))
    return found


def command_in(folder, processes):
    # A supervisor would restart the job itself, and so finish it after one kill.
    return [*faults.command(folder, processes), *(["--restarts=0"] if processes > 1 else [])]


def broken_run(folder, processes, wanted, expected, rng):
    """Breaks one run until it ends. Returns its kills, and whether it ended as expected."""
    command = command_in(folder, processes)
    kills = collections.Counter()
    while True:
        kinds = [kind for kind in (wanted - kills).elements() if "export" not in kind]
        if not kinds or not break_training(folder, command, kind := rng.choice(kinds), rng):
            break
        kills[str(kind)] += 1
    run(*command, cwd=folder)
    is_same = True
    for _ in range(max(1, min(3, wanted["SIGKILL in an export"]))):
        if (wanted - kills)["SIGKILL in an export"] and break_export(folder, rng):
            kills["SIGKILL in an export"] += 1
        elif (folder / "model").exists():
            shutil.rmtree(folder / "model")
        run(*EXPORT, cwd=folder)
        is_same &= outcome(folder) == expected
    return kills, is_same


def main(root):
    rng = np.random.default_rng(0)
    same = collections.Counter()
    for processes, counts in KILLS.items():
        unbroken = root / f"unbroken-{processes}"
        run(*command_in(unbroken, processes), cwd=unbroken)
        run(*EXPORT, cwd=unbroken)
        wanted = collections.Counter(counts)
        while wanted:
            folder = Path(tempfile.mkdtemp(dir=root)) / "job"
            kills, is_same = broken_run(folder, processes, wanted, outcome(unbroken), rng)
            wanted -= kills
            if is_same:
                same += kills
            print(
                f"{'The same' if is_same else f'DIFFERENT in {folder}'}: {dict(kills)}", flush=True
            )
    total = sum(sum(counts.values()) for counts in KILLS.values())
    print(f"{same.total()} of {total} kills ended with the same bits: {dict(same)}")
    return same.total() == total


if __name__ == "__main__":
    scratch = Path(tempfile.mkdtemp(prefix="oarlock-faults-"))
    if not main(scratch):
        raise SystemExit(f"The runs are in {scratch}.")
    shutil.rmtree(scratch)
