"""`oarlock serve` against FastAPI around `predict`, across changes of version, and overloaded.

python -m benchmarks.serving.run FOLDER PEER_PYTHON [speed] [versions] [overload]

FOLDER keeps the models between runs. PEER_PYTHON has FastAPI, Uvicorn and commit 8d8b5dd.
"""

import contextlib
import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet

import oarlock as ol
from benchmarks.serving import load
from tests.processes import wait_until
from tests.serving.http.servers import accepts, serving

FOLDER = Path(sys.argv[1]).absolute()
PEER_PYTHON = os.path.abspath(sys.argv[2])
PREDICT = "/v1/models/clicks:predict"
USER_COLUMNS = "user", "country", "device", "age", "hour", "visits"
ITEM_COLUMNS = "item", "category", "brand", "seller", "price", "rating"
ROUNDS = 12
ROUND_S = 0.5


def clicks(rows, seed):
    """A log of 20,000 users and 5,000 items, each with five more columns."""
    rng, pulls = np.random.default_rng(seed), np.random.default_rng(0).normal(0, 0.6, 20_000)
    user, item = (20_000 * rng.random(rows) ** 2).astype(int), rng.integers(0, 5000, rows)
    hour = rng.integers(0, 24, rows)
    taste = np.where(user % 3 == item % 40 % 3, 0.8, 0) + np.sin(hour / 4) / 2
    columns = {
        "user": np.char.add("u", user.astype(str)),
        "country": np.char.add("c", (user % 60).astype(str)),
        "device": np.array(["phone", "tablet", "desktop"])[user % 3],
        "age": 18 + user % 61,
        "hour": hour,
        "visits": rng.poisson(5, rows),
        "item": np.char.add("i", item.astype(str)),
        "category": np.char.add("k", (item % 40).astype(str)),
        "brand": np.char.add("b", (item % 301).astype(str)),
        "seller": np.char.add("s", (item % 997).astype(str)),
        "price": (item * 7919 % 20_000 / 100),
        "rating": 1 + item % 41 / 10,
        "clicked": pulls[user] + pulls[-item] + taste - 1.5 > rng.logistic(size=rows),
    }
    return pa.table(columns)


def single_rows():
    rows = clicks(2000, seed=1).drop_columns("clicked").to_pylist()
    return [{"instances": [row]} for row in rows]


def candidates(is_repeated):
    """The peer needs the user's columns for each candidate. Columns are its quickest form."""
    bodies = []
    for seed in range(50):
        table = clicks(500, 2 + seed).to_pydict()
        user = {
            name: [table[name][0]] * 500 if is_repeated else table[name][0] for name in USER_COLUMNS
        }
        columns = user | {name: table[name] for name in ITEM_COLUMNS}
        bodies.append({"instances" if is_repeated else "inputs": columns})
    return bodies


def scores(answer):
    (values,) = json.loads(answer.body).values()
    return np.array(values)


def after(seconds):
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end


def percentiles(answers):
    p50, p99, most = 1000 * np.percentile([x.latency_s for x in answers], [50, 99, 100])
    return f"median {p50:.2f} ms, p99 {p99:.2f}, longest {most:.0f}"


@contextlib.contextmanager
def peer():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PEER_PYTHON, "-m", "uvicorn", "peer:app", f"--port={port}", "--log-level=error"]
    environment = os.environ | {"MODEL": str(FOLDER / "clicks")}
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parent) as process:
        try:
            wait_until(lambda: accepts(port))
            yield process, port
        finally:
            process.terminate()


def compare(title, sides, clients):
    """Each side is a process, a port and bodies. They take turns, after a round of warm-up."""
    answers, cpu_s = {name: [] for name in sides}, {name: np.zeros(2) for name in sides}
    for round_number in range(1 + ROUNDS):
        for name, (process, port, bodies) in sides.items():
            both = psutil.Process(process.pid), psutil.Process()
            before = [sum(x.cpu_times()[:2]) for x in both]
            got = load.in_turn(port, PREDICT, bodies, clients, after(ROUND_S))
            if round_number:
                answers[name] += got
                cpu_s[name] += np.subtract([sum(x.cpu_times()[:2]) for x in both], before)
    print(title)
    for name, got in answers.items():
        assert {answer.status for answer in got} == {200}
        server, client = cpu_s[name] / (ROUNDS * ROUND_S)
        print(
            f"  {name}: {len(got) / (ROUNDS * ROUND_S):,.0f} requests/s, {percentiles(got)}; "
            f"cores: server {server:.2f}, client {client:.2f}"
        )
    ours, theirs = ({x.request: x for x in got} for got in answers.values())
    for request in ours.keys() & theirs.keys():
        np.testing.assert_allclose(scores(ours[request]), scores(theirs[request]), atol=1e-5)


def speed():
    with serving(FOLDER / "clicks") as server, peer() as theirs:
        ours, rows = (server.process, server.port), single_rows()
        for clients in 32, 1:
            sides = {"oarlock": (*ours, rows), "FastAPI": (*theirs, rows)}
            compare(f"One row, {clients} clients", sides, clients)
        sides = {"oarlock": (*ours, candidates(False)), "FastAPI": (*theirs, candidates(True))}
        compare("One user and 500 candidates, 1 client", sides, 1)


def versions(changes=100):
    """Four models take turns. Each answer must be wholly that of a model that was current."""
    exports = [FOLDER / f"day {day}" for day in range(4)]
    for day, export in enumerate(exports):
        if not export.exists():
            ol.fit(clicks(20_000, 100 + day), "clicked", epochs=1).export(export)
    rows = [body["instances"][0] for body in single_rows()[:400]]
    bodies = [{"instances": rows[start : start + 2]} for start in range(0, 400, 2)]
    expected = np.array([ol.load(export).predict(rows).reshape(-1, 2) for export in exports])
    folder = FOLDER / "versions"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(exports[1], folder / "1")
    memory_mib, copied_s, live_s = [], [0, 0], [0, 0]

    def publish():
        for number in range(2, 2 + changes):
            copied_s.append(time.perf_counter())
            shutil.copytree(exports[number % 4], folder / str(number))
            server.wait_for(f"Serving version {number}.")
            live_s.append(time.perf_counter())
            shutil.rmtree(folder / str(number - 1))
            memory_mib.append(psutil.Process(server.process.pid).memory_info().rss >> 20)

    with serving(folder, "--name=clicks") as server:
        publisher = threading.Thread(target=publish)
        publisher.start()
        answers = load.in_turn(server.port, PREDICT, bodies, 8, lambda: not publisher.is_alive())
    wrong = 0
    for answer in (answer for answer in answers if answer.status == 200):
        oldest = np.searchsorted(live_s, answer.sent_s) - 1
        newest = np.searchsorted(copied_s, answer.sent_s + answer.latency_s) - 1
        possible = expected[np.arange(oldest, newest + 1) % 4, answer.request]
        wrong += np.abs(possible - scores(answer)).max(1).min() > 1e-5
    print(f"{len(memory_mib)} changes of version, in {np.median(np.diff(live_s[2:])):.1f} s each")
    print(f"  statuses {dict(Counter(x.status for x in answers))}, {wrong} wrong or mixed")
    print(f"  {percentiles(answers)}; MiB after each tenth: {memory_mib[9::10]}")


def overload():
    bodies = candidates(False)
    with serving(FOLDER / "clicks") as server:
        capacity = len(load.in_turn(server.port, PREDICT, bodies, 4, after(3))) / 3
        phases = [(capacity / 2, 3), (10 * capacity, 8), (capacity / 2, 1), (capacity / 2, 3)]
        answers = load.at_rate(server.port, PREDICT, bodies, phases)
        memory_mib = psutil.Process(server.process.pid).memory_info().rss >> 20
    print(f"It serves {capacity:.0f} requests/s of 500 candidates, and ends with {memory_mib} MiB")
    answers.sort(key=lambda answer: answer.sent_s)
    for rate, seconds in phases:
        count = round(rate * seconds)
        phase, answers = answers[:count], answers[count:]
        print(f"  {rate:.0f} requests/s for {seconds} s")
        for status in sorted({answer.status for answer in phase}):
            got = [answer for answer in phase if answer.status == status]
            print(f"    {status}: {len(got) / seconds:.0f}/s, {percentiles(got)}")


if __name__ == "__main__":
    # The client's collections would count as the server's latency.
    gc.disable()
    if not (FOLDER / "clicks").exists():
        # Both sides serve one export, so the older one has to write it.
        FOLDER.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(clicks(100_000, seed=0), FOLDER / "clicks.parquet")
        train = (
            "import oarlock as ol; ol.fit('clicks.parquet', 'clicked', epochs=1).export('clicks')"
        )
        subprocess.run([PEER_PYTHON, "-c", train], cwd=FOLDER, check=True)
    for part in speed, versions, overload:
        if part.__name__ in sys.argv[3:] or not sys.argv[3:]:
            part()
