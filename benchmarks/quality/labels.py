"""Test AUCs of two related labels, each alone and both in one model.

python labels.py FOLDER
"""

import sys
from pathlib import Path

import oarlock as ol

LABELS = ["liked", "loved"]


def main(folder: Path) -> None:
    train, test = (folder / f"two-labels.{part}.csv" for part in ("train", "test"))
    together = ol.fit(train, LABELS, split="random").evaluate(test)
    for label, other in LABELS, LABELS[::-1]:
        alone = ol.fit(train, label, ignore=[other], split="random").evaluate(test)
        print(f"{label}: {alone['auc']:.4f} alone, {together[f'auc/{label}']:.4f} together")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
