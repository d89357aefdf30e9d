"""What a new version of a model with a 512 MB table costs, if 2% of its rows have changed."""

import tempfile
import time
from pathlib import Path

import numpy as np
import optax

import oarlock as ol

ROWS, DIM, TOUCHED = 4_000_000, 32, 0.02
VERSIONS = 11


def score(params, batch, key=None):
    return batch["vectors"]["item"] @ params


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    table = ol.Table("item", ROWS, DIM, ol.optim.RowwiseAdagrad(0.1))
    embedding = ol.Embedding({"item": ol.Feature(table)})
    trainer = ol.Trainer(score, np.ones(DIM, np.float32), optax.sgd(0.1), embedding=embedding)
    requests = [{"ids": {"item": rng.integers(ROWS, size=256)}} for _ in range(300)]
    with tempfile.TemporaryDirectory() as folder:
        for version in range(1, VERSIONS + 1):
            batch = {"ids": {"item": rng.choice(ROWS, int(TOUCHED * ROWS), replace=False)}}
            trainer.train([batch], epochs=1)
            out = Path(folder, str(version))
            _, export_s = timed(trainer.export, score, requests[0], out)
            if version not in (1, 2, VERSIONS):
                continue
            written = sum(x.st_size for x in map(Path.stat, out.iterdir()) if x.st_nlink == 1)
            model, load_s = timed(ol.serving.load, out)
            # The first round has each block of the files checked.
            seconds = [timed(model.predict, rows)[1] for rows in requests * 2][len(requests) :]
            print(
                f"Version {version}: {written / 1e6:.1f} MB written in {export_s:.1f} s, loaded in "
                f"{load_s:.2f} s, 256 rows scored in {1000 * np.median(seconds):.2f} ms"
            )
