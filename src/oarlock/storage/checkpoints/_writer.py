"""Writes one checkpoint at a time, on a thread of its own, while training goes on."""

import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base import remote
from oarlock._base.types import JsonObject
from oarlock.runtime.messages import Channel, first_of, first_reported, gather
from oarlock.storage.checkpoints import _format
from oarlock.storage.checkpoints._format import Checkpoint, Piece, PieceEntry
from oarlock.storage.checkpoints._series import Series
from oarlock.storage.checkpoints._shards import Snapshots, named_arrays
from oarlock.storage.regions import Sharded


class Writer:
    """Saves a state into a series. All processes call its methods together.

    Each process writes its own pieces, and then process 0 writes the manifest. A state with a
    value that is not finite is not saved.

    Args:
        series: Where the checkpoints go.
        layout: Describes each of the state's device arrays.
        keep: How many of the latest checkpoints stay, besides the best.
        may_be_infinite: The names of arrays, such as masks, that never were finite.
        before: Is called with the step, on the writing thread.
        after: Is called with the step and the whole checkpoint's folder, on the writing thread.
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
        self._series = series
        self._layout = layout
        self._keep = keep
        self._may_be_infinite = may_be_infinite
        self._before = before
        self._after = after
        self._snapshots = Snapshots(layout)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def save(self, step: int, arrays: Sequence[jax.Array], notes: JsonObject) -> None:
        """Wait for the last save, copy the state, and start to write the copy.

        If the step is saved already, only its notes are replaced.
        """
        self.wait()
        if first_of(lambda: self._series.has(step)):
            first_of(lambda: self._replace_notes(step, notes))
            return
        self._thread = threading.Thread(
            target=self._run,
            args=(Channel("checkpoint"), step, self._snapshots.take(arrays), notes),
            name="oarlock-checkpoint",
            daemon=True,
        )
        self._thread.start()

    def wait(self) -> None:
        """Wait until the last save has ended, and raise its error if it has failed."""
        if self._thread is not None:
            self._thread.join()
        self.check()

    def check(self) -> None:
        """Raise the error of a save that has failed, once."""
        error = self._error
        if error is not None:
            self._error = None
            raise error

    def _replace_notes(self, step: int, notes: JsonObject) -> None:
        saved = Checkpoint(self._series.at(step))
        # The capacities describe the arrays, which stay as they are.
        notes = notes | {"capacities": saved.notes.get("capacities", {})}
        _format.write_manifest(saved.path, saved.arrays.values(), saved.pieces, notes, replace=True)

    def _run(self, channel: Channel, step: int, pieces: list[Piece], notes: JsonObject) -> None:
        try:
            with channel.used():
                self._before(step)
                self._check_finite(step, pieces)
                self._write(step, pieces, notes)
                self._after(step, self._series.at(step))
        except BaseException as error:
            self._error = error

    def _check_finite(self, step: int, pieces: list[Piece]) -> None:
        places = (_place_not_finite(piece) for piece in pieces if not self._is_finite(piece))
        place = first_reported(next(places, None))
        if place is not None:
            raise FloatingPointError(
                f"Step {step} was not saved, because {place} is not finite. {self._what_is_left()}"
            )

    def _is_finite(self, piece: Piece) -> bool:
        if not jnp.issubdtype(piece.array.dtype, jnp.inexact):
            return True
        return piece.array.name in self._may_be_infinite or bool(np.isfinite(piece.values).all())

    def _write(self, step: int, pieces: list[Piece], notes: JsonObject) -> None:
        entries: list[PieceEntry] = []
        failure = None
        try:
            entries = _format.write_pieces(self._series.partial(step), jax.process_index(), pieces)
        except OSError as error:
            failure = _cause(error)
        # An accelerator's host copies are not reused, so their memory can go now.
        pieces.clear()
        failure = first_reported(failure)
        entries_by_process = gather(entries)

        def commit() -> None:
            try:
                if failure is not None:
                    raise OSError(failure)
                self._commit(step, entries_by_process, notes)
            except OSError as error:
                self._series.abandon(step)
                raise OSError(
                    f"Could not save step {step} in {self._series.path}: {_cause(error)}. "
                    + self._what_is_left()
                ) from None

        first_of(commit)

    def _commit(
        self, step: int, entries_by_process: list[list[PieceEntry]], notes: JsonObject
    ) -> None:
        folder = self._series.partial(step)
        for process, entries in enumerate(entries_by_process):
            if entries and not remote.exists(remote.join(folder, entries[0]["file"])):
                raise OSError(f"process {process} does not share this file system")
        all_entries = [entry for entries in entries_by_process for entry in entries]
        _format.write_manifest(folder, named_arrays(self._layout).values(), all_entries, notes)
        self._series.commit(step, self._keep)

    def _what_is_left(self) -> str:
        """A sentence for an error, about the checkpoint that the next run will start from."""
        try:
            steps = self._series.steps()
        except OSError:
            return "The next run goes on from the last step that was saved."
        if steps:
            return f"Step {steps[-1]} is intact, and the next run goes on from there."
        return "There is no earlier checkpoint."


def _place_not_finite(piece: Piece) -> str:
    """The array's name, and for a table also the first such id."""
    name = piece.array.name
    if not name.startswith("table/") or name.endswith("/clock"):
        return repr(name)
    row = np.argwhere(~np.isfinite(piece.values))[0, 0]
    return f"id {piece.where[0][row]} of {name!r}"


def _cause(error: OSError) -> str:
    return error.strerror or str(error)
