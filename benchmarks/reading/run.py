"""Reading and encoding, in one process and in two, beside commit 8d8b5dd and Arrow alone.

python -m benchmarks.reading.run FOLDER [RELEASED_PYTHON]

It keeps the logs of Criteo's form that it writes in FOLDER, which take 5.6 GB. RELEASED_PYTHON is
that of an installation of commit 8d8b5dd. The programs take turns, so that a machine whose speed
varies treats all alike, and the ratios are those of the medians.
"""

import collections
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cli.clicks import write_clicks, write_criteo

HERE = Path(__file__).parent
ROWS, MANY_ROWS = 2_000_000, 20_000_000
ROUNDS = 3
SMALL_FILES = 5000


def measure(name: str, *command: object) -> list[dict]:
    """Returns the figures of each process that the command starts, and prints them."""
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout
    processes = [json.loads(line) for line in output.splitlines()]
    for figures in processes:
        shown = ", ".join(f"{round(value, 2):,} {key}" for key, value in figures.items())
        print(f"{name}: {shown}", flush=True)
    return processes


def log_of(folder: Path, rows: int) -> Path:
    if not (path := folder / f"criteo-{rows}.txt").exists():
        write_criteo(path, rows, 0)
    return path


def large_files(folder: Path, released: str | None) -> None:
    ours = HERE / "ours.py"
    commands = {
        "Oarlock": [sys.executable, ours],
        "Two processes": [sys.executable, "-m", "oarlock", "launch", "--processes=2", ours],
        "Arrow alone": [sys.executable, HERE / "arrow_alone.py"],
    }
    if released:
        commands["Commit 8d8b5dd"] = [released, HERE / "released.py"]
    all_seconds, all_cpu = collections.defaultdict(list), collections.defaultdict(list)
    for _ in range(ROUNDS):
        for name, command in commands.items():
            processes = measure(name, *command, log_of(folder, ROWS))
            all_seconds[name].append(max(figures["seconds"] for figures in processes))
            all_cpu[name].append(sum(figures["CPU seconds"] for figures in processes))
    seconds = {name: statistics.median(values) for name, values in all_seconds.items()}
    cpu = {name: statistics.median(values) for name, values in all_cpu.items()}
    for name in commands:
        print(f"Median of {name}: {seconds[name]:.1f} seconds, {cpu[name]:.1f} CPU seconds")
    if released:
        print(f"{seconds['Commit 8d8b5dd'] / seconds['Oarlock']:.2f} times as fast as 8d8b5dd")
    print(f"{seconds['Oarlock'] / seconds['Arrow alone']:.2f} times as long as Arrow alone")
    print(f"Two processes take {cpu['Two processes'] / cpu['Oarlock']:.2f} times the CPU time")

    (many,) = measure(f"{MANY_ROWS:,} rows", *commands["Oarlock"], log_of(folder, MANY_ROWS))
    print(
        f"A row takes {many['seconds'] / MANY_ROWS / (seconds['Oarlock'] / ROWS):.2f} times as "
        f"long, with {many['peak MiB'] - many['MiB of vocabularies']:,.0f} MiB beyond vocabularies"
    )


def small_files(released: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(SMALL_FILES):
            write_clicks(Path(folder, f"{number:04}.csv"), 20, seed=number)
        program = HERE / "small_files.py"
        (ours,) = measure("Oarlock", sys.executable, program, f"{folder}/*.csv")
        if released:
            # It would take minutes over all of them.
            (old,) = measure("Commit 8d8b5dd", released, program, f"{folder}/00*.csv")
            print(f"Small files are read {old['ms a file'] / ours['ms a file']:.0f} times as fast")


def main(folder: str, released: str | None = None) -> None:
    small_files(released)
    large_files(Path(folder), released)


if __name__ == "__main__":
    main(*sys.argv[1:])
