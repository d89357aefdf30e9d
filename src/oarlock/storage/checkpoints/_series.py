"""A run's checkpoints: a folder for each step, which gets its name only once it is whole."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from oarlock._base import remote
from oarlock._base.checks import check_integer
from oarlock.runtime.messages import first_of, gather
from oarlock.storage.checkpoints._disk import sync
from oarlock.storage.checkpoints._format import Checkpoint, DamagedError

_T = TypeVar("_T")


class Series:
    def __init__(self, run: remote.Location) -> None:
        self.path = remote.join(run, "checkpoints")
        #: The steps that `load` has had to pass over.
        self.damaged: set[int] = set()

    def steps(self) -> list[int]:
        names = remote.names(self.path)
        found = {int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name)}
        return sorted(found - self.damaged)

    def at(self, step: int) -> str | Path:
        return remote.join(self.path, str(step))

    def partial(self, step: int) -> str | Path:
        """Where it is written."""
        return remote.join(self.path, f"{step}.partial")

    def has(self, step: int) -> bool:
        return remote.exists(self.at(step))

    def load(
        self,
        which: int | Literal["latest", "best"],
        read: Callable[[Checkpoint], _T],
        warn: Callable[[str], None],
    ) -> _T:
        """`read` of a checkpoint, in every process. For a damaged one, the one before stands in."""
        steps = first_of(self.steps)
        if which not in ("latest", "best"):
            if check_integer('A step, unless it is "latest" or "best",', which, 0) not in steps:
                raise ValueError(f"{self.path} has no step {which}. It has {steps or 'none'}.")
            steps = [which]
        if not steps:
            raise ValueError(f"There is no checkpoint in {self.path}.")
        found: list[str] = []
        latest = steps[-1]
        while True:
            step, damage = latest, None
            try:
                checkpoint = Checkpoint(self.at(step))
                best = _best_step(checkpoint) if which == "best" else None
                if best in steps:
                    step = best
                    checkpoint = Checkpoint(self.at(step))
                elif best is not None and not found:
                    found.append(f"The best checkpoint, {self.at(best)}, is gone.")
                result = read(checkpoint)
            except DamagedError as error:
                damage = str(error)
            # Each process reads other pieces, so one may find what the others do not.
            if not (damage := next(filter(None, gather(damage)), None)):
                if found:
                    warn(f"{' '.join(found)} Using step {step} instead.")
                return result
            found.append(damage)
            steps.remove(step)
            if not steps:
                raise DamagedError(
                    f"{damage} No other can take its place. Restore it, or start a new folder."
                )
            self.damaged.add(step)
            latest = max((earlier for earlier in steps if earlier < step), default=steps[0])

    def tidy(self, step: int) -> None:
        """Make way for training on from `step`."""
        if later := [saved for saved in self.steps() if saved > step]:
            raise ValueError(
                f"This trainer is at step {step}, but {self.path} has step {later[-1]}. Call "
                "restore() to go on from there, or start a new folder with a WarmStart."
            )
        for damaged in self.damaged:
            names = (f"{damaged}.damaged{'-again' * n}" for n in itertools.count())
            paths = (remote.join(self.path, name) for name in names)
            self._set_aside(damaged, next(itertools.filterfalse(remote.exists, paths)))
        self._remove_leftovers()

    def commit(self, step: int, keep: int) -> None:
        """Name a finished checkpoint, and then drop all but the last `keep` and their best."""
        self._name(step)
        steps = self.steps()
        dropped = set(steps[:-keep])
        # Whichever a run has to fall back on, the one that was best at that time is still there.
        for kept in steps[-keep:] if dropped else ():
            with contextlib.suppress(DamagedError):
                dropped -= {_best_step(Checkpoint(self.at(kept)))}
        for old in dropped:
            self._drop(old)

    def abandon(self, step: int) -> None:
        """Remove what a failed save has left."""
        shutil.rmtree(self.partial(step), ignore_errors=True)

    def _name(self, step: int) -> None:
        sync(Path(self.partial(step)))
        Path(self.partial(step)).rename(self.at(step))
        sync(Path(self.path))

    def _drop(self, step: int) -> None:
        shutil.rmtree(Path(self.at(step)).rename(self.partial(step)))

    def _set_aside(self, step: int, target: str | Path) -> None:
        Path(self.at(step)).rename(target)

    def _remove_leftovers(self) -> None:
        for leftover in Path(self.path).glob("[0-9]*.partial"):
            shutil.rmtree(leftover)


def _best_step(checkpoint: Checkpoint) -> int | None:
    best = checkpoint.notes["progress"]["best"]
    return best and best["step"]
