"""Writes one checkpoint at a time, on a thread of its own."""

import os
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base import remote
from oarlock.runtime.messages import Channel, first_of, gather
from oarlock.storage.checkpoints import _format
from oarlock.storage.checkpoints._disk import tensorstore_errno
from oarlock.storage.checkpoints._format import Checkpoint, Piece
from oarlock.storage.checkpoints._series import Series
from oarlock.storage.checkpoints._shards import Snapshots, named_arrays
from oarlock.storage.regions import Sharded


class Writer:
    """All processes call its methods together.

    Args:
        may_be_infinite: The names of arrays, such as masks, that never were finite.
        before, after: Listeners, which run on the writing thread.
    """

    def __init__(
        self,
        series: Series,
        layout: Sequence[Sharded],
        keep: int,
        may_be_infinite: Collection[str],
        before: Callable[[int], None],
        after: Callable[[int, str | Path], None],
    ) -> None:
        self._series, self._layout, self._keep = series, layout, keep
        self._snapshots = Snapshots(layout)
        self._may_be_infinite = may_be_infinite
        self._before, self._after = before, after
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def save(self, step: int, leaves: Sequence[jax.Array], notes: dict[str, Any]) -> None:
        """Returns once the state is copied, and that is after the last save has ended."""
        self.wait()
        if first_of(lambda: self._series.has(step)):
            first_of(lambda: self._amend(step, notes))
            return
        self._thread = threading.Thread(
            target=self._run,
            args=(Channel("checkpoint"), step, self._snapshots.take(leaves), notes),
            name="oarlock-checkpoint",
            daemon=True,
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def check(self) -> None:
        """Raise the error of a save that has failed, once."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def _amend(self, step: int, notes: dict[str, Any]) -> None:
        saved = Checkpoint(self._series.at(step))
        _format.write_manifest(saved.path, saved.arrays.values(), saved.pieces, notes)

    def _run(self, channel: Channel, step: int, pieces: list[Piece], notes: dict[str, Any]) -> None:
        try:
            with channel.used():
                self._before(step)
                self._write(step, pieces, notes)
                self._after(step, self._series.at(step))
        except BaseException as error:
            self._error = error

    def _write(self, step: int, pieces: list[Piece], notes: dict[str, Any]) -> None:
        folder, entries, cause = self._series.partial(step), [], None
        bad = next((_where_not_finite(p) for p in pieces if not self._is_sound(p)), None)
        if bad := next(filter(None, gather(bad)), None):
            raise FloatingPointError(
                f"Step {step} was not saved, because {bad} is not finite. {self._intact()}"
            )
        try:
            entries = _format.write_pieces(folder, jax.process_index(), pieces)
        except (OSError, ValueError) as error:  # TensorStore raises the latter.
            cause = _cause(error)
        pieces.clear()
        entries_by_process, causes = zip(*gather((entries, cause)), strict=True)

        def commit() -> None:
            try:
                if cause := next(filter(None, causes), None):
                    raise OSError(cause)
                for process, own in enumerate(entries_by_process):
                    if own and not remote.exists(_format.part_of(folder, process)):
                        raise OSError(f"process {process} does not share this file system")
                arrays = named_arrays(self._layout).values()
                listed = [entry for own in entries_by_process for entry in own]
                _format.write_manifest(folder, arrays, listed, notes)
                self._series.commit(step, self._keep)
            except OSError as error:
                self._series.abandon(step)
                raise OSError(
                    f"Could not save step {step} in {self._series.path}: {_cause(error)}. "
                    + self._intact()
                ) from None

        first_of(commit)

    def _is_sound(self, piece: Piece) -> bool:
        return (
            not jnp.issubdtype(piece.array.dtype, jnp.inexact)
            or piece.array.name in self._may_be_infinite
            or bool(np.isfinite(piece.values).all())
        )

    def _intact(self) -> str:
        try:
            steps = self._series.steps()
        except OSError:
            return "The next run goes on from the last step that was saved."
        if steps:
            return f"Step {steps[-1]} is intact, and the next run goes on from there."
        return "There is no earlier checkpoint."


def _where_not_finite(piece: Piece) -> str:
    if not piece.array.name.startswith("table/") or piece.array.name.endswith("/clock"):
        return repr(piece.array.name)
    row = np.argwhere(~np.isfinite(piece.values))[0, 0]
    return f"id {piece.where[0][row]} of {piece.array.name!r}"


def _cause(error: Exception) -> str:
    """The system's words, without the pages of context that TensorStore adds."""
    number = tensorstore_errno(error)
    return getattr(error, "strerror", None) or (os.strerror(number) if number else str(error))
