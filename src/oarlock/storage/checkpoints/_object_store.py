"""A run's checkpoints in an object store.

A store cannot rename a folder. So a checkpoint is written in its final place, and counts once it
has its manifest, which goes last. Each process uploads and fetches its own pieces, so hosts need
not share a disk.
"""

import contextlib
from pathlib import Path

from oarlock._base import remote
from oarlock.storage.checkpoints._format import MANIFEST
from oarlock.storage.checkpoints._series import Series


def series_in(run: remote.Location) -> Series:
    """The checkpoints of the run at a path or a URL."""
    return ObjectStoreSeries(run) if remote.is_remote(run) else Series(run)


class ObjectStoreSeries(Series):
    """A `Series` in which the manifest, and not the folder's name, marks a whole checkpoint."""

    def partial(self, step: int) -> str | Path:
        return self.at(step)

    def has(self, step: int) -> bool:
        return remote.exists(remote.join(self.at(step), MANIFEST))

    def steps(self) -> list[int]:
        return [step for step in super().steps() if self.has(step)]

    def abandon(self, step: int) -> None:
        with contextlib.suppress(OSError):
            if not self.has(step):
                remote.remove(self.at(step))

    def _publish(self, step: int) -> None:
        """Writing the manifest has done this."""

    def _drop(self, step: int) -> None:
        remote.remove_file(remote.join(self.at(step), MANIFEST))
        remote.remove(self.at(step))

    def _set_aside(self, step: int, target: str | Path) -> None:
        with remote.reaching(target):
            store, old = remote.filesystem(str(self.at(step)))
            _, new = remote.filesystem(str(target))
            for key in store.find(old):
                store.cp_file(key, new + key.removeprefix(old))
        self._drop(step)

    def _remove_partial_ones(self) -> None:
        for step in super().steps():
            if not self.has(step):
                remote.remove(self.at(step))
