"""Moves a run's state and progress to and from the checkpoints of its folder."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import jax

from oarlock._base.checks import difference
from oarlock._base.types import JsonObject
from oarlock.embedding import stored
from oarlock.storage.checkpoints import Changes, Checkpoint, Writer, pieces_of, restore
from oarlock.training import _optimizers
from oarlock.training._hooks import Hook
from oarlock.training._progress import Progress
from oarlock.training._run import Run
from oarlock.training._state import unwrap_prng_key
from oarlock.training.folder import Folder


class Checkpoints:
    """Restores a run, and refuses to go on with one that had other settings.

    Args:
        run: What a restore puts the state and the progress into.
        folder: The run's.
        keep: How many of the latest checkpoints stay, besides the best.
        config: The seed and the user's settings, as JSON.
        describe_optimizers: Gives the optimizers' description. It takes a trace, so it waits
            until the run trains.

    Attributes:
        committed: The progress that the folder has, from the last restore or whole save.
    """

    def __init__(
        self,
        run: Run,
        folder: Folder,
        keep: int,
        config: JsonObject,
        describe_optimizers: Callable[[], JsonObject],
    ) -> None:
        self.run = run
        self.folder = folder
        self.keep = keep
        self.committed = Progress()
        self._config = config
        self._describe_optimizers = functools.cache(describe_optimizers)
        #: As the restored checkpoint describes them. Format version 1 does not.
        self._stored_optimizers: JsonObject | None = None
        self._changes = Changes()
        #: The checkpoint that the state was last taken from unchanged, until a save builds on it.
        self._restored: Checkpoint | None = None

    def restore(self, which: int | Literal["latest", "best"]) -> None:
        """Replace the run's state and progress with a checkpoint's."""
        embedding = self.run.feeder.embedding

        def read(checkpoint: Checkpoint) -> tuple[Iterator[jax.Array], Checkpoint, bool]:
            change = difference(checkpoint.notes["config"], self._config)
            if change is not None:
                raise ValueError(
                    f"{checkpoint.path} was trained with {change}. "
                    "Undo that, or start a new folder."
                )
            replaced = {}
            if embedding is not None:
                capacities = checkpoint.notes.get("capacities", {})
                replaced = stored.enlarged(embedding, checkpoint, capacities)
            return restore(self.run.layout.leaves, checkpoint, replaced), checkpoint, bool(replaced)

        arrays, checkpoint, is_enlarged = self.folder.checkpoints.load(which, read, warnings.warn)
        notes = checkpoint.notes
        self._restored = None if is_enlarged else checkpoint
        # The old state goes first, so that the devices need no room for two.
        self.run.state = jax.tree.map(lambda _: None, self.run.state)
        self.run.state = self.run.layout.build(arrays)
        self.run.progress = Progress(**notes["progress"])
        self.committed = dataclasses.replace(self.run.progress)
        self._stored_optimizers = notes.get("optimizers")
        if embedding is not None:
            stored.note_kinds(embedding, self.run.state.tables)

    def check_same_optimizers(self) -> None:
        """Refuse to train a restored run on with another optimizer, rate or schedule."""
        if self._stored_optimizers is None:
            return
        change = _optimizers.change(self._stored_optimizers, self._describe_optimizers())
        if change is not None:
            raise ValueError(
                f"{self.folder.location} was trained with {change}. Undo that, or start a new "
                "folder. To go on from its weights there, pass warm_start=WarmStart(old_folder)."
            )

    def changes(self) -> Changes:
        """What the next save can build on. Call it before training changes a restored state."""
        restored, self._restored = self._restored, None
        if restored is not None and restored.notes["progress"]["step"] == self.run.progress.step:
            self._changes.start_from(restored, pieces_of(self.run.layout.leaves, self.arrays()))
        return self._changes

    def arrays(self) -> list[jax.Array]:
        """The state's arrays, as a checkpoint stores them."""
        return [unwrap_prng_key(leaf) for leaf in jax.tree.leaves(self.run.state)]

    def notes(self) -> JsonObject:
        """What a checkpoint of the run as it is now stores besides its arrays."""
        return {
            "progress": dataclasses.asdict(self.run.progress),
            "config": self._config,
            "optimizers": self._describe_optimizers(),
            "capacities": stored.capacities(self.run.feeder.embedding),
        }


class Saver:
    """Saves a run in the background during one call of `train`, and tells the hooks."""

    def __init__(self, checkpoints: Checkpoints, hooks: Sequence[Hook]) -> None:
        self._checkpoints = checkpoints
        self._run = checkpoints.run
        self._folder = checkpoints.folder
        self._hooks = hooks
        self._writer = Writer(
            self._folder.checkpoints,
            self._run.layout.leaves,
            checkpoints.changes(),
            checkpoints.keep,
            self._run.layout.never_finite,
            before=self._before_writing,
            after=self._after_writing,
        )
        #: The progress of the latest save, which may still be under way.
        self._saved = checkpoints.committed
        self._saved_at = time.monotonic()
        #: When the latest save began to hold training up, and when its writing began.
        self._paused_at = self._writing_at = 0.0
        #: When training went on, or None if it still waits.
        self._resumed_at: float | None = None

    def seconds_since_save(self) -> float:
        """The time since the latest save, or since the call began."""
        return time.monotonic() - self._saved_at

    def save(self) -> None:
        """Start a save, unless nothing has happened since the last."""
        progress = self._run.progress
        if progress != self._saved:
            paused_at = time.monotonic()
            # The last save's thread still reads the fields below.
            self._writer.wait()
            self._saved = dataclasses.replace(progress)
            self._paused_at = paused_at
            self._resumed_at = None
            self._writer.save(progress.step, self._checkpoints.arrays(), self._checkpoints.notes())
            self._resumed_at = time.monotonic()
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Wait until the latest save has ended, and raise its error if it has failed."""
        self._writer.wait()

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting."""
        self._writer.check()

    def _before_writing(self, step: int) -> None:
        self._writing_at = time.monotonic()
        for hook in self._hooks:
            hook.before_save(step)
        self._folder.push()

    def _after_writing(self, step: int, path: str | Path) -> None:
        self._checkpoints.committed = self._saved
        times = {
            "pause_s": (self._resumed_at or time.monotonic()) - self._paused_at,
            "write_s": time.monotonic() - self._writing_at,
        }
        self._folder.plot("checkpoint", step, times)
        for hook in self._hooks:
            hook.after_save(step, path)
