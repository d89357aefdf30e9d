"""What saving 2 GB costs a run that touches 2% of its rows in between, and Orbax. Linux only."""

import dataclasses
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from memory import resident_bytes
from ours import embedding_for, inputs_for
from workloads import WORKLOADS

import oarlock as ol

WORKLOAD = dataclasses.replace(WORKLOADS["one-hot"], rows=310_000)
TOUCHED = 0.02
#: The first two of so many saves are whole. The others each add a patch to one of two chains.
SAVES = 22
#: Each round has this many steps before its save, as many from the save on, and as many after.
STEPS = 60
PEERS = {"Orbax": {}, "Orbax, uncompressed": {"use_compression": False}}
PEER_ROUNDS = (4, 10, 16)


def loss(params, batch, key):
    return params * sum((x * x).sum(1) for x in batch["vectors"].values())


def batches():
    """The steps between two saves read all of a random 2% of each table's rows."""
    rng = np.random.default_rng(0)
    while True:
        size = int(TOUCHED * WORKLOAD.rows)
        pools = np.stack([rng.choice(WORKLOAD.rows, size, False) for _ in range(WORKLOAD.tables)])
        ids = [pools[:, rng.integers(size, size=WORKLOAD.batch)] for _ in range(20)]
        for step in range(3 * STEPS):
            yield {"ids": inputs_for(WORKLOAD, np.ascontiguousarray(ids[step % len(ids)]))}


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


class Watch(ol.training.Hook):
    """Saves come every 3 * STEPS. The baseline is the quicker of the steps before and after."""

    def __init__(self, folder: Path):
        self.folder, self.at, self.saved = folder, {}, threading.Event()
        self.seconds, self.memory, self.written = (defaultdict(list) for _ in range(3))

    def after_save(self, step, path):
        self.kind = "Oarlock, whole" if step // (3 * STEPS) in (1, 2) else "Oarlock, changes"
        sizes = [file.stat() for file in files_in(path)]
        self.written[self.kind].append(sum(x.st_size for x in sizes if x.st_nlink == 1))
        self.saved.set()

    def after_loop(self, trainer, record):
        rounds, step = divmod(trainer.step, 3 * STEPS)
        if step == 0:
            self.before = reset_peak()
            self.saved.clear()
        elif rounds and step == STEPS:
            # A save that outlasts these steps is charged for the wait too.
            self.saved.wait()
            self.memory[self.kind].append(resident_bytes("VmHWM") - self.before)
        self.at[trainer.step] = time.perf_counter()
        if rounds and step == 2 * STEPS:
            times = [self.at[trainer.step - n * STEPS] for n in (3, 2, 1, 0)]
            before, during, after = np.diff(times)
            self.seconds[self.kind].append(during - min(before, after))
            for name, options in PEERS.items() if rounds in PEER_ROUNDS else ():
                self.save_blocking(name, options, jax.tree.leaves(trainer.tables))
            self.at[trainer.step] = time.perf_counter()

    def save_blocking(self, name, options, leaves):
        before, start = reset_peak(), time.perf_counter()
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
            checkpointer.save(self.folder / name, leaves)
        self.seconds[name].append(time.perf_counter() - start)
        self.memory[name].append(resident_bytes("VmHWM") - before)
        self.written[name].append(sum(x.stat().st_size for x in files_in(self.folder / name)))
        shutil.rmtree(self.folder / name)
        os.sync()


def restore_seconds(trainer: ol.Trainer, folder: Path, step: int) -> float:
    """The files come from the disk, and not from the page cache."""
    for path in files_in(folder / "checkpoints" / str(step)):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    trainer.restore(step)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        trainer = ol.Trainer(
            loss,
            np.float32(1),
            optax.sgd(0.0),
            embedding=embedding_for(WORKLOAD),
            folder=name,
            steps_per_loop=10,
            save_every=3 * STEPS,
            keep=SAVES + 1,  # as for Orbax, no deletion is timed
        )
        size, watch = sum(x.nbytes for x in jax.tree.leaves(trainer.tables)), Watch(Path(name))
        trainer.train(batches(), max_steps=(3 * SAVES + 2) * STEPS, hooks=[watch])
        # The call has ended with a save of its own.
        watch.written["Oarlock, changes"].pop()
        saves = [1, SAVES] * 3
        restores = [restore_seconds(trainer, Path(name), 3 * STEPS * save) for save in saves]
    print(f"The state has {size / 1e9:.2f} GB.")
    for name, seconds in watch.seconds.items():
        ratio = np.median(watch.seconds["Oarlock, changes"]) / np.median(seconds)
        print(
            f"{name}: {np.median(seconds):.2f} s of training ({min(seconds):.2f} to "
            f"{max(seconds):.2f}), of which a save of changes is {ratio:.2f}; writes "
            f"{np.median(watch.written[name]) / size:.3f}x the state; extra memory up to "
            f"{max(watch.memory[name]) / size:.2f}x"
        )
    whole, patched = np.median(np.reshape(restores, (-1, 2)), axis=0)
    patches = (SAVES - 1) // 2
    print(f"A restore takes {whole:.1f} s if whole, and {patched:.1f} s after {patches} patches.")
