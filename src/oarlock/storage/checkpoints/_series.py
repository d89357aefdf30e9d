"""A run's checkpoints on a file system: a folder for each step, named only once it is whole."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from oarlock._base import remote
from oarlock._base.checks import check_integer
from oarlock._base.files import sync
from oarlock.runtime.messages import first_of, first_reported
from oarlock.storage.checkpoints._format import Checkpoint, DamagedError

_Result = TypeVar("_Result")


class Series:
    """The folder `checkpoints` of a run. All processes call `load`, and process 0 alone writes.

    Attributes:
        path: That folder.
        damaged: The steps that `load` has had to pass over.
    """

    def __init__(self, run: remote.Location) -> None:
        self.path = remote.join(run, "checkpoints")
        self.damaged: set[int] = set()

    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint, in rising order."""
        names = remote.names(self.path)
        found = {int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name)}
        return sorted(found - self.damaged)

    def at(self, step: int) -> str | Path:
        """The folder of a step's whole checkpoint."""
        return remote.join(self.path, str(step))

    def partial(self, step: int) -> str | Path:
        """The folder in which a step's checkpoint is written."""
        return remote.join(self.path, f"{step}.partial")

    def has(self, step: int) -> bool:
        """Whether a step's checkpoint was written to the end."""
        return remote.exists(self.at(step))

    def load(
        self,
        which: int | Literal["latest", "best"],
        read: Callable[[Checkpoint], _Result],
        warn: Callable[[str], None],
    ) -> _Result:
        """Call `read` on a checkpoint. If that is damaged, the one before it stands in.

        Args:
            which: A step, for which nothing stands in, or "latest" or "best".
            read: Reads what the caller needs, and so finds any damage in it.
            warn: Is told when another checkpoint has stood in.

        Raises:
            ValueError: There is no such checkpoint, or no intact one.
        """
        candidates = self._candidates(which)
        problems: list[str] = []
        newest = candidates[-1]
        while True:
            step = newest
            damage = None
            try:
                checkpoint = Checkpoint(self.at(step))
                best = _best_step(checkpoint) if which == "best" else None
                if best in candidates:
                    step = best
                    checkpoint = Checkpoint(self.at(step))
                elif best is not None and not problems:
                    problems.append(f"The best checkpoint, {self.at(best)}, is gone.")
                result = read(checkpoint)
            except DamagedError as error:
                damage = str(error)
            # Each process reads other pieces, so one may find what the others do not.
            damage = first_reported(damage)
            if damage is None:
                if problems:
                    warn(f"{' '.join(problems)} Using step {step} instead.")
                return result
            problems.append(damage)
            candidates.remove(step)
            if not candidates:
                raise DamagedError(
                    f"{damage} No other can take its place. Restore it, or start a new folder."
                )
            self.damaged.add(step)
            newest = max((other for other in candidates if other < step), default=candidates[0])

    def tidy(self, step: int) -> None:
        """Make way for training on from `step`: move damaged checkpoints, and remove partial ones.

        Raises:
            ValueError: There is a later checkpoint, which training would overwrite.
        """
        later = [saved for saved in self.steps() if saved > step]
        if later:
            raise ValueError(
                f"This trainer is at step {step}, but {self.path} has step {later[-1]}. Call "
                "restore() to go on from there, or start a new folder with a WarmStart."
            )
        for damaged in self.damaged:
            names = (f"{damaged}.damaged{'-again' * count}" for count in itertools.count())
            paths = (remote.join(self.path, name) for name in names)
            self._set_aside(damaged, next(path for path in paths if not remote.exists(path)))
        self._remove_partial_ones()

    def commit(self, step: int, keep: int) -> None:
        """Make a finished checkpoint count, and drop all but the last `keep` and the best."""
        self._publish(step)
        steps = self.steps()
        dropped = set(steps[:-keep])
        if not dropped:
            return
        # Whichever a run has to fall back on, the one that was best at that time is still there.
        for kept in steps[-keep:]:
            with contextlib.suppress(DamagedError):
                dropped -= {_best_step(Checkpoint(self.at(kept)))}
        for old in dropped:
            self._drop(old)

    def abandon(self, step: int) -> None:
        """Remove what a failed save has left."""
        shutil.rmtree(self.partial(step), ignore_errors=True)

    def _candidates(self, which: int | Literal["latest", "best"]) -> list[int]:
        steps = first_of(self.steps)
        if which in ("latest", "best"):
            if not steps:
                raise ValueError(f"There is no checkpoint in {self.path}.")
            return steps
        step = check_integer('A step, unless it is "latest" or "best",', which, 0)
        if step not in steps:
            raise ValueError(f"{self.path} has no step {step}. It has {steps or 'none'}.")
        return [step]

    # The methods below are those that an object store has to do in another way.

    def _publish(self, step: int) -> None:
        partial = Path(self.partial(step))
        sync(partial)
        partial.rename(self.at(step))
        sync(Path(self.path))

    def _drop(self, step: int) -> None:
        # It is renamed first, so that a kill cannot leave half a checkpoint that looks whole.
        shutil.rmtree(Path(self.at(step)).rename(self.partial(step)))

    def _set_aside(self, step: int, target: str | Path) -> None:
        Path(self.at(step)).rename(target)

    def _remove_partial_ones(self) -> None:
        for partial in Path(self.path).glob("[0-9]*.partial"):
            shutil.rmtree(partial)


def _best_step(checkpoint: Checkpoint) -> int | None:
    """The step of the best validation up to the time of that checkpoint."""
    best = checkpoint.notes["progress"]["best"]
    return None if best is None else best["step"]
