"""What one save of 2 GB costs a training run, beside a blocking Orbax save. Linux only."""

import dataclasses
import itertools
import tempfile
import time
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
ROUNDS = 5
#: Each round has this many steps before its save, and as many from the save on.
STEPS = 600
PEERS = {"Orbax": {}, "Orbax, uncompressed": {"use_compression": False}}


def loss(params, batch, key):
    return params * sum((x * x).sum(1) for x in batch["vectors"].values())


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


class Watch(ol.training.Hook):
    """Saves come every 3 * STEPS. The baseline is the quicker of the steps before and after."""

    def __init__(self, folder: Path):
        self.folder, self.at, self.saved = folder, {}, set()
        self.seconds = {name: [] for name in ("Oarlock", *PEERS)}
        self.memory = {name: [] for name in self.seconds}

    def after_save(self, step, path):
        self.saved.add(step)

    def after_loop(self, trainer, record):
        step = trainer.step
        self.at[step] = time.perf_counter()
        if step % (3 * STEPS) == 0:
            self.before = reset_peak()
        elif step > 3 * STEPS and step % (3 * STEPS) == STEPS:
            assert step - STEPS in self.saved, "the save outlasted the steps that were timed"
            self.memory["Oarlock"].append(resident_bytes("VmHWM") - self.before)
        elif step > 3 * STEPS and step % (3 * STEPS) == 2 * STEPS:
            before, during, after = np.diff([self.at[step - n * STEPS] for n in (3, 2, 1, 0)])
            self.seconds["Oarlock"].append(during - min(before, after))
            print(f"Before, with and after a save: {before:.1f}, {during:.1f}, {after:.1f} s")
            for name, options in PEERS.items():
                self.save_blocking(name, options, jax.tree.leaves(trainer.tables))
            self.at[step] = time.perf_counter()

    def save_blocking(self, name, options, leaves):
        before, start = reset_peak(), time.perf_counter()
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
            checkpointer.save(self.folder / f"{name} {len(self.seconds[name])}", leaves)
        self.seconds[name].append(time.perf_counter() - start)
        self.memory[name].append(resident_bytes("VmHWM") - before)


if __name__ == "__main__":
    batches = [{"ids": inputs_for(WORKLOAD, b)} for b in itertools.islice(WORKLOAD.batches(), 100)]
    with tempfile.TemporaryDirectory() as folder:
        trainer = ol.Trainer(
            loss,
            np.float32(1),
            optax.sgd(0.0),
            embedding=embedding_for(WORKLOAD),
            folder=folder,
            steps_per_loop=10,
            save_every=3 * STEPS,
            keep=ROUNDS + 1,  # as for Orbax, no deletion is timed
        )
        size, watch = sum(x.nbytes for x in jax.tree.leaves(trainer.tables)), Watch(Path(folder))
        trainer.train(batches * 1000, max_steps=(3 * ROUNDS + 2) * STEPS, hooks=[watch])
        start = time.perf_counter()
        trainer.restore()
        print(f"{size / 1e9:.2f} GB of state, restored in {time.perf_counter() - start:.1f} s.")
    for name, seconds in watch.seconds.items():
        ratio = np.median(watch.seconds["Oarlock"]) / np.median(seconds)
        print(
            f"{name}: {np.median(seconds):.2f} s of training, median of {np.round(seconds, 2)}, "
            f"of which ours is {ratio:.2f}; extra memory up to "
            f"{max(watch.memory[name]) / size:.2f}x the state"
        )
