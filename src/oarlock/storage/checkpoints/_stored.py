"""Checkpoints in an object store. It cannot rename, so one counts once it has its manifest."""

import contextlib
import itertools
from pathlib import Path

from oarlock._base import remote
from oarlock.storage.checkpoints._format import MANIFEST
from oarlock.storage.checkpoints._series import Series


class StoredSeries(Series):
    """Each process uploads and fetches its own pieces, so hosts need not share a disk."""

    def partial(self, step: int) -> str | Path:
        return self.at(step)

    def has(self, step: int) -> bool:
        return remote.exists(remote.join(self.at(step), MANIFEST))

    def steps(self) -> list[int]:
        return list(filter(self.has, super().steps()))

    def abandon(self, step: int) -> None:
        with contextlib.suppress(OSError):
            if not self.has(step):
                remote.remove(self.at(step))

    def _name(self, step: int) -> None:
        pass

    def _drop(self, step: int) -> None:
        remote.remove(remote.join(self.at(step), MANIFEST))
        remote.remove(self.at(step))

    def _set_aside(self, step: int, target: str | Path) -> None:
        with remote.reaching(target):
            system, old = remote.filesystem(str(self.at(step)))
            new = remote.filesystem(str(target))[1]
            for name in system.find(old):
                system.cp_file(name, new + name.removeprefix(old))
        self._drop(step)

    def _remove_leftovers(self) -> None:
        for step in itertools.filterfalse(self.has, super().steps()):
            remote.remove(self.at(step))


def series_in(run: remote.Location) -> Series:
    return (StoredSeries if remote.is_remote(run) else Series)(run)
