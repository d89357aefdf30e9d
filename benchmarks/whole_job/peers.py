"""LightGBM and Vowpal Wabbit on the click log. It runs in the peers' environment.

python peers.py lightgbm|vowpal_wabbit FOLDER
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import vowpalwabbit
from sklearn.metrics import roc_auc_score

NAMES = [f"c{n}" for n in range(40)]
NUMBERS, IDS = NAMES[1:14], NAMES[14:]
VALIDATION_ROWS = 30_000


def read(path: Path) -> pa.Table:
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=NAMES),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(IDS, pa.string())),
    )


def light(folder: Path) -> tuple[float, np.ndarray]:
    """Has its default settings, with native categories, and stops early."""
    start = time.perf_counter()
    x = read(folder / "train.tsv").to_pandas(categories=IDS)
    y = x.pop("c0")
    model = lightgbm.train(
        {"objective": "binary", "verbose": -1},
        lightgbm.Dataset(x[VALIDATION_ROWS:], y[VALIDATION_ROWS:]),
        num_boost_round=1000,
        valid_sets=[lightgbm.Dataset(x[:VALIDATION_ROWS], y[:VALIDATION_ROWS])],
        callbacks=[lightgbm.early_stopping(20, verbose=False)],
    )
    seconds = time.perf_counter() - start
    return seconds, model.predict(read(folder / "test.tsv").to_pandas(categories=IDS)[x.columns])


def write_for_wabbit(source: Path, path: Path) -> None:
    """An integer becomes the id of its rounded logarithm, as is usual for Criteo's logs."""
    table = read(source)
    parts = [pc.if_else(pc.equal(table["c0"], 1), "1 |", "-1 |")]
    for name in NUMBERS + IDS:
        values = table[name]
        if name in NUMBERS:
            values = pc.round(pc.multiply(pc.log1p(values), 3)).cast(pa.string())
        parts.append(pc.binary_join_element_wise(name, values.fill_null(""), "="))
    lines = pa.table({"line": pc.binary_join_element_wise(*parts, " ")})
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(lines, path, options)


def wabbit(folder: Path) -> tuple[float, np.ndarray]:
    """Takes one linear pass. The time to write its own format is not counted."""
    with tempfile.TemporaryDirectory() as scratch:
        for part in "train", "test":
            write_for_wabbit(folder / f"{part}.tsv", Path(scratch, part))
        start = time.perf_counter()
        flags = f"--quiet --loss_function logistic -b 24 -d {scratch}/train -f {scratch}/model"
        vowpalwabbit.Workspace(flags).finish()
        seconds = time.perf_counter() - start
        flags = f"--quiet -t -i {scratch}/model -d {scratch}/test -p {scratch}/predictions"
        vowpalwabbit.Workspace(flags).finish()
        return seconds, pd.read_csv(f"{scratch}/predictions", header=None)[0].to_numpy()


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    seconds, scores = {"lightgbm": light, "vowpal_wabbit": wabbit}[sys.argv[1]](folder)
    auc = roc_auc_score(read(folder / "test.tsv")["c0"], scores)
    print(json.dumps({"seconds": round(seconds, 1), "auc": round(auc, 4)}))
