"""Test scores of `oarlock.fit` in a table beside those of the peers.

Where the test rows are drawn at random, the only setting is that the validation rows are too.

python ours.py FOLDER SEEDS [TABLE...]
"""

import json
import sys
from pathlib import Path

import pandas as pd

import oarlock as ol

METRICS = {"binary": "auc", "multiclass": "log_loss", "regression": "rmse"}


def main(folder: Path, seeds: int, names: list[str]) -> None:
    tables, lines = json.loads((folder / "tables.json").read_text()), []
    for name in names or tables:
        split = None if tables[name].get("is_dated") else "random"
        for seed in range(seeds):
            model = ol.fit(folder / f"{name}.train.csv", "y", split=split, seed=seed)
            score = model.evaluate(folder / f"{name}.test.csv")[METRICS[tables[name]["task"]]]
            lines.append({"table": name, "seed": seed, "model": "Oarlock", "score": score})
            print(json.dumps(lines[-1]), flush=True)
    results = pd.concat([pd.read_json(folder / "peers.jsonl", lines=True), pd.DataFrame(lines)])
    means = results.pivot_table("score", "table", "model")
    means["lead"] = means["Oarlock"] - means["CatBoost"]
    means = means.join(pd.DataFrame(tables).T[["task", "is_untuned"]])
    print(means.to_string(float_format="{:.4f}".format))
    aucs = means[means.task == "binary"].groupby("is_untuned")[["CatBoost", "Oarlock"]]
    print(aucs.mean().to_string(float_format="{:.4f}".format))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
