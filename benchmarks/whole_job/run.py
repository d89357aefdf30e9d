"""From a click log to a trained model, and then to predictions, beside the peers.

python -m benchmarks.whole_job.run FOLDER QUALITY_PYTHON TORCH_PYTHON [OTHER_PYTHON]

It keeps the log that it writes in FOLDER. The two Pythons are those that `make quality` and
`make benchmark` install, and OTHER_PYTHON is that of another checkout. Every command
runs alone, and starts without compiled programs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cli.clicks import write_criteo

HERE = Path(__file__).parent
ROWS = {"train": 2_000_000, "test": 200_000}


def timed(*command: object, **environment: str) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, check=True
    ).stdout
    return round(time.perf_counter() - start, 1), output.decode()


def oarlock(folder: Path, *flags: str, with_predict: bool, python: str = sys.executable) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")

        def command(*arguments: object) -> tuple[float, str]:
            return timed(python, "-m", "oarlock", *arguments, XDG_CACHE_HOME=scratch)

        seconds, _ = command("train", folder / "train.tsv", "--label=c0", "--out", run, *flags)
        _, printed = command("evaluate", run, folder / "test.tsv", "--json")
        figures = {"seconds": seconds, "auc": round(json.loads(printed)["auc"], 4)}
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        rates = sorted(record["rows_per_s"] for record in records if "rows_per_s" in record)
        figures["median rows/s"] = round(rates[len(rates) // 2])
        if with_predict:
            out = run / "predictions.csv"
            figures["predict"], _ = command("predict", run, folder / "train.tsv", "--out", out)
        if not flags:
            figures["schema"] = json.loads((run / "schema.json").read_text())
        return figures


def show(name: str, figures: dict) -> None:
    print(name, {key: value for key, value in figures.items() if key != "schema"}, flush=True)


def main(folder: Path, quality_python: str, torch_python: str, other: str | None = None) -> None:
    for seed, (part, rows) in enumerate(ROWS.items()):
        if not (folder / f"{part}.tsv").exists():
            write_criteo(folder / f"{part}.tsv", rows, seed, with_interactions=True)
    ours = oarlock(folder, with_predict=True)
    show("Oarlock", ours)
    sizes = {view["column"]: len(view["values"]) + 1 for view in ours["schema"]["views"]}
    show("PyTorch", json.loads(timed(torch_python, HERE / "in_torch.py", json.dumps(sizes))[1]))
    show("Oarlock, linear", oarlock(folder, "--model=linear", "--epochs=1", with_predict=False))
    for peer in "vowpal_wabbit", "lightgbm":
        show(peer, json.loads(timed(quality_python, HERE / "peers.py", peer, folder)[1]))
    if other:
        show("The other checkout", oarlock(folder, with_predict=True, python=other))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
