"""Test AUCs of `oarlock.fit` in a table beside those of the peers.

The test rows are drawn at random, so the only setting is that the validation rows are too.

python ours.py FOLDER SEEDS
"""

import json
import sys
from pathlib import Path

import pandas as pd

import oarlock as ol


def main(folder: Path, seeds: int) -> None:
    tables, lines = json.loads((folder / "tables.json").read_text()), []
    for name in tables:
        for seed in range(seeds):
            model = ol.fit(folder / f"{name}.train.csv", "y", split="random", seed=seed)
            auc = model.evaluate(folder / f"{name}.test.csv")["auc"]
            lines.append({"table": name, "seed": seed, "model": "Oarlock", "auc": auc})
            print(json.dumps(lines[-1]), flush=True)
    results = pd.concat([pd.read_json(folder / "peers.jsonl", lines=True), pd.DataFrame(lines)])
    means = results.pivot_table("auc", "table", "model")
    means["lead"] = means["Oarlock"] - means.drop(columns="Oarlock").max(axis=1)
    means["best possible"] = pd.Series({k: v.get("best_possible") for k, v in tables.items()})
    print(means.to_string(float_format="{:.4f}".format))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
