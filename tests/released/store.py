"""Writes what users would have stored with a release, as one archive for the tests to open.

Run it with that release installed, from the repository's root:

    python -m tests.released.store tests/released/COMMIT.tar.xz

An archive is never written anew. A release with another format adds one of its own.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import oarlock as ol
from oarlock.cli import main
from tests.training import models

SMALL = "members = 2\ndim = 2\nhidden = [4]\nepochs = 4\nbatch_size = 64\n"
DECLARED = 'features = [{kind = "hashed", key = "seen", buckets = 16, max_length = 3}]\n'
#: By model: its label, the rest of its settings, and whether it is exported in 8 bits.
RUNS = {
    "linear": ("size", "", False),
    "fm": ("spent", DECLARED, True),
    "deepfm": ("clicked", 'weight = "weight"\n', False),
    "dlrm": ("size", 'split_by = "town"\n', True),
    "dcnv2": ("clicked", 'split_by = "when"\nnegative_rate = 0.5\n', False),
}
LABELS = "clicked", "size", "spent"
WITH_L2 = ol.optim.Adagrad(0.3, l2=0.05)


def visits(rows, seed):
    """Three labels, and a column of each type that a later release might read in another way."""
    rng = np.random.default_rng(seed)
    site, town, tenths = (
        rng.integers(0, 6, rows),
        rng.integers(0, 12, rows),
        rng.integers(1, 9, rows),
    )
    price = np.float32(tenths / 10)
    tags = [rng.permutation(["a", "b", "c|d"])[: rng.integers(1, 4)].tolist() for _ in range(rows)]
    score = np.where(site % 2 == tenths % 2, 1.5, -1.5) + town / 6 - 1 + rng.normal(0, 0.5, rows)
    towns = ["Zürich", "Land's End", *(f"town {number}" for number in range(10))]
    columns = {
        "clicked": (score > 0).astype(int),
        "size": np.array([1, 2, 10])[np.digitize(score, [-1, 1])],
        "spent": 50 + 10 * score,
        "site": [f"s{number}" for number in site],
        "town": [towns[number].encode() for number in town],
        "price": price,
        "widened": np.float32(rng.integers(1, 9, rows) / 10).astype(float),
        "when": np.datetime64("2024-01-01", "s")
        + rng.integers(0, 20 * 86400, rows).astype("m8[s]"),
        "member": rng.random(rows) < 0.3,
        "tags": tags,
        "seen": [[f"i{i}" for i in rng.integers(0, 30, rng.integers(1, 70))] for _ in range(rows)],
        "weight": rng.integers(0, 4, rows),
    }
    return pa.table(columns)


def oarlock(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        assert not stop.code, arguments


def predict(model):
    oarlock("predict", model, "test.parquet", "--out", f"{model}.csv")


def keep_best_and_last(run):
    history = models.records(Path(run), "validation")
    best = min(history, key=lambda record: record.get("log_loss", record["loss"]))
    for checkpoint in Path(run, "checkpoints").iterdir():
        if int(checkpoint.name) not in (best["step"], history[-1]["step"]):
            shutil.rmtree(checkpoint)


def store_ready_models():
    for name, (label, settings, int8) in RUNS.items():
        Path(f"{name}.toml").write_text(f'model = "{name}"\nlabel = "{label}"\n{SMALL}{settings}')
        ignored = [f"--ignore={other}" for other in LABELS if other != label]
        oarlock("train", "train.parquet", "--config", f"{name}.toml", *ignored, "--out", name)
        keep_best_and_last(name)
        oarlock("export", name, "--out", f"{name}-export", *(["--int8"] if int8 else []))
        predict(name)
        predict(f"{name}-export")
        Path(f"{name}.toml").unlink()


def store_halfway(name, data, *flags):
    """A run as it was after its second epoch of four, and what it predicted in the end."""
    oarlock("train", data, *flags, "--checkpoint-every=1", "--out", name)
    predict(name)
    shutil.rmtree(name)
    stop_after = 2

    class Stopped(Exception):
        pass

    def stop(display, trainer, record):
        if record["epoch"] == stop_after:
            raise Stopped

    from oarlock.cli._progress import TrainingDisplay

    original, TrainingDisplay.after_validation = TrainingDisplay.after_validation, stop
    with contextlib.suppress(Stopped):
        oarlock("train", data, *flags, "--checkpoint-every=1", "--out", name)
    TrainingDisplay.after_validation = original
    keep_best_and_last(name)


def logits(params, batch):
    return (batch["vectors"]["item"] * batch["vectors"]["history"]) @ params["w"]


def store_trainer():
    batches = models.click_batches([6] * 4)
    trainer, embedding = models.clicks(rule=WITH_L2, folder="trainer")
    trainer.train(batches, max_steps=2)
    trainer.export(logits, batches[0], "trainer-export")
    (scores,) = trainer.predict(logits, batches[:1])
    shutil.copytree("trainer", "stopped")
    trainer.train(batches, epochs=1)
    shutil.rmtree("trainer")
    Path("stopped").rename("trainer")
    final = [leaf.tolist() for leaf in jax.tree.leaves(models.contents(trainer, embedding))]
    Path("trainer.json").write_text(json.dumps({"scores": scores.tolist(), "final": final}))


def anonymous(member):
    """Without the owner, and without TensorBoard's files, whose names have the host's."""
    if "tfevents" in member.name or member.name.endswith(".html"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        parquet.write_table(visits(600, 0), "train.parquet")
        parquet.write_table(visits(40, 1), "test.parquet")
        parquet.write_table(visits(300, 2), "today.parquet")
        store_ready_models()
        store_halfway("halfway", "train.parquet", "--config=deepfm/config.toml")
        store_halfway("halfway-latest", "train.parquet", "--config=dcnv2/config.toml")
        # A retrain stores the absolute path of its parent, which is replaced by a neutral one.
        store_halfway("halfway-retrain", "today.parquet", "--init-from=deepfm", "--epochs=4")
        for name in "config.toml", "inputs.json":
            path = Path("halfway-retrain", name)
            path.write_text(path.read_text().replace(str(Path(folder).resolve()), "/runs"))
        store_trainer()
        with tarfile.open(out, "x:xz") as archive:
            archive.add(".", filter=anonymous)
