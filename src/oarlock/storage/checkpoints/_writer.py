"""Writes one checkpoint at a time, on a thread of its own, while training goes on."""

import concurrent.futures
import functools
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base import remote
from oarlock._base.types import JsonObject
from oarlock.runtime.messages import Channel, first_of, first_reported, gather
from oarlock.storage.checkpoints import _format
from oarlock.storage.checkpoints._changes import Changes, digest_bytes
from oarlock.storage.checkpoints._format import Checkpoint, Part, PieceEntry
from oarlock.storage.checkpoints._series import Series
from oarlock.storage.checkpoints._shards import named_arrays, pieces_of
from oarlock.storage.regions import Sharded

#: On a CPU, a save copies at most this share of the state, or so many bytes if that is more.
_COPIED_SHARE = 1 / 8
_COPIED_BYTES = 2**27


def bytes_to_save(shards: Sequence[jax.ShapeDtypeStruct], platform: str) -> int:
    """About the host memory that saving takes, for the distinct shards that a process has."""
    size = sum(math.prod(shard.shape) * shard.dtype.itemsize for shard in shards)
    digests = sum(digest_bytes(shard.shape, shard.dtype.itemsize) for shard in shards)
    return digests + (min(size, _most_copied(size)) if platform == "cpu" else size)


class _Work(NamedTuple):
    """The parts of one save, by their numbers."""

    #: These read the state itself, so training waits until the event is set.
    borrowed: dict[int, Part]
    has_let_go: threading.Event
    owned: dict[int, Part]

    def let_go(self) -> None:
        self.borrowed.clear()
        self.has_let_go.set()


class Writer:
    """Saves a state into a series. All processes call its methods together.

    Each process writes its own pieces, and then process 0 writes the manifest. A state with a
    value that is not finite is not saved.

    An accelerator's state is copied to the host whole. On a CPU, only so much of what has to be
    written is copied. Training waits while the rest is written straight from the state.

    Args:
        series: Where the checkpoints go.
        layout: Describes each of the state's device arrays.
        changes: Says what a save can take over from an earlier one.
        keep: How many of the latest checkpoints stay, besides the best.
        may_be_infinite: The names of arrays, such as masks, that never were finite.
        before: Is called with the step, on the writing thread.
        after: Is called with the step and the whole checkpoint's folder, on the writing thread.
    """

    def __init__(
        self,
        series: Series,
        layout: Sequence[Sharded],
        changes: Changes,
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
        self._changes = changes
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def save(self, step: int, arrays: Sequence[jax.Array], notes: JsonObject) -> None:
        """Wait for the last save, and start to write this one. Return when the state may change.

        If the step is saved already, only its notes are replaced.
        """
        self.wait()
        if first_of(lambda: self._series.has(step)):
            first_of(lambda: self._replace_notes(step, notes))
            return
        pieces = pieces_of(self._layout, arrays)
        # A run that keeps one checkpoint has no checkpoint before the last to build on.
        parts = dict(enumerate(self._changes.parts(pieces, chains=2 if self._keep > 1 else 1)))
        borrowed: dict[int, Part] = {}
        if any(device.platform == "cpu" for device in arrays[0].devices()):
            room = _most_copied(sum(piece.values.nbytes for piece in pieces))
            parts, borrowed = _copied_within(room, parts)
        has_let_go = threading.Event()
        self._thread = threading.Thread(
            target=self._run,
            args=(Channel("checkpoint"), step, _Work(borrowed, has_let_go, parts), notes),
            name="oarlock-checkpoint",
            daemon=True,
        )
        if not borrowed:
            has_let_go.set()
        self._thread.start()
        has_let_go.wait()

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
        _format.write_manifest(
            saved.path, saved.arrays.values(), saved.pieces, saved.depth, notes, replace=True
        )

    def _run(self, channel: Channel, step: int, work: _Work, notes: JsonObject) -> None:
        try:
            with channel.used():
                self._before(step)
                self._check_finite(step, work.borrowed | work.owned)
                self._write(step, work, notes)
                self._after(step, self._series.at(step))
        except BaseException as error:
            self._error = error
        finally:
            work.let_go()

    def _check_finite(self, step: int, parts: Mapping[int, Part]) -> None:
        """The rows that have not changed were checked when they were written."""
        with concurrent.futures.ThreadPoolExecutor(_format.FILES_AT_ONCE) as pool:
            places = list(pool.map(self._place_not_finite, (parts[key] for key in sorted(parts))))
        place = first_reported(next(filter(None, places), None))
        if place is not None:
            raise FloatingPointError(
                f"Step {step} was not saved, because {place} is not finite. {self._what_is_left()}"
            )

    def _place_not_finite(self, part: Part) -> str | None:
        """The array's name if it has such a value, and for a table with ids also the first."""
        name, _, dtype = part.piece.array
        if not jnp.issubdtype(dtype, jnp.inexact) or name in self._may_be_infinite:
            return None
        is_finite = np.isfinite(part.values)
        if is_finite.all():
            return None
        if not name.startswith("table/") or name.endswith("/clock") or self._has_keys(name):
            return repr(name)
        row = np.argwhere(~is_finite)[0, 0]
        return f"id {part.piece.where[0][row if part.rows is None else part.rows[row]]} of {name!r}"

    def _has_keys(self, array: str) -> bool:
        """Whether an array is of a table with keys, whose rows are not numbered by ids."""
        tallies = (name for name in named_arrays(self._layout) if name.endswith("/tally"))
        return any(array.startswith(name.removesuffix("tally")) for name in tallies)

    def _write(self, step: int, work: _Work, notes: JsonObject) -> None:
        write = functools.partial(
            _format.write_parts, self._series.partial(step), jax.process_index(), step
        )
        entries: list[PieceEntry] = []
        failure = None
        try:
            entries += write(work.borrowed)
            work.let_go()
            entries += write(work.owned)
        except OSError as error:
            failure = _cause(error)
        work.let_go()
        work.owned.clear()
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
        self._changes.note_saved(self._series.at(step), self._changes.depth, entries)

    def _commit(
        self, step: int, entries_by_process: list[list[PieceEntry]], notes: JsonObject
    ) -> None:
        folder = self._series.partial(step)
        for process, entries in enumerate(entries_by_process):
            if entries and not remote.exists(remote.join(folder, entries[0]["file"])):
                raise OSError(f"process {process} does not share this file system")
        all_entries = [entry for entries in entries_by_process for entry in entries]
        _format.write_manifest(
            folder, named_arrays(self._layout).values(), all_entries, self._changes.depth, notes
        )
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


def _most_copied(state_bytes: int) -> int:
    return max(_COPIED_BYTES, int(_COPIED_SHARE * state_bytes))


def _copied_within(room: int, parts: dict[int, Part]) -> tuple[dict[int, Part], dict[int, Part]]:
    """Copies of the parts that fit in so many bytes, and the other parts."""
    fitting = {}
    for number, part in parts.items():
        if part.file_bytes <= room:
            fitting[number] = part
            room -= part.file_bytes
    with concurrent.futures.ThreadPoolExecutor() as pool:
        copies = dict(zip(fitting, pool.map(_detached, fitting.values()), strict=True))
    return copies, {number: part for number, part in parts.items() if number not in copies}


def _detached(part: Part) -> Part:
    """A copy with no view of the state, since XLA does not update a viewed array in place."""
    values = part.piece.values
    stand_in = np.broadcast_to(np.zeros((), values.dtype), values.shape)
    return part.copied()._replace(piece=part.piece._replace(values=stand_in))


def _cause(error: OSError) -> str:
    return error.strerror or str(error)
