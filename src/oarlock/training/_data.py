"""Tells one call's data from another's, so that each is trained from where it was left.

Data is known by its first batch, unless it has been given a name.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from oarlock._base import batches as _rows
from oarlock.embedding import Bags
from oarlock.runtime.messages import gather
from oarlock.training._feed import of_epoch
from oarlock.training._state import Progress
from oarlock.training._stream import Stream

_NAMED = "name: "
#: So many unfinished iterators are kept for later calls, with the batches read ahead from each.
_MOST_STREAMS = 16


class _Known(NamedTuple):
    stream: Stream
    key: str


class Data:
    """The data of all of a trainer's calls. All processes call its methods together."""

    def __init__(self, feed: str, was_cut_off: bool = False) -> None:
        self._feed, self._reads = feed, feed != "broadcast" or not jax.process_index()
        #: Whether the trainer began from a checkpoint that was saved in the middle of a call.
        self._was_cut_off = was_cut_off
        self._given: Any = None
        self._key = ""
        self._streams: list[_Known] = []
        self._stream: Stream | None = None
        #: The batches of epoch 0, if they have been opened to see the first.
        self._opened: Sequence[Any] | Stream | None = None

    def select(self, data: Any, name: str | None, progress: Progress) -> None:
        """Makes `progress` say where the run is in `data`."""
        self._opened = self._stream = None
        # A loader may shuffle anew each time, while a list may have been refilled.
        is_same = data is self._given and not isinstance(data, Sequence)
        if name is not None:
            key = _NAMED + name
        elif is_same:
            key = self._key
        else:
            key = self._key_of(data)
        if key != progress.data and key not in progress.other_data:
            self._admit(key, isinstance(data, Iterator), progress)
        progress.turn_to(key)
        self._given, self._key = data, key

    def rest_of_epoch(self, progress: Progress) -> Iterable[Any]:
        opened, self._opened = self._opened, None
        if not self._reads:
            return ()
        if opened is None or progress.epoch:
            opened = self._open(self._given, progress.epoch)
        if not isinstance(opened, Stream):
            return map(opened.__getitem__, range(progress.batch, len(opened)))
        others = [known for known in self._streams if known.stream is not opened]
        self._streams = [*others, _Known(opened, self._key)][-_MOST_STREAMS:]
        if opened.used > progress.batch:
            raise ValueError(
                f"This iterator is past batch {progress.batch}, where the run is in its epoch "
                f"{progress.epoch}, and cannot go back. Pass a new one."
            )
        states, own = progress.iterator_states, jax.process_index() * (self._feed == "per_process")
        is_usable = states and (self._feed != "per_process" or len(states) == jax.process_count())
        opened.jump(progress.batch, states[own] if is_usable else None)
        self._stream = opened
        return opened.read(progress.batch)

    def advance(self, progress: Progress) -> None:
        """After some steps."""
        self._was_cut_off = False
        if self._stream is not None:
            self._stream.release(progress.batch)

    def end_epoch(self, progress: Progress) -> None:
        self._streams = [known for known in self._streams if known.stream is not self._stream]
        self._stream = None
        progress.epoch, progress.batch, progress.iterator_states = progress.epoch + 1, 0, []

    def note_states(self, progress: Progress) -> None:
        """Before a save."""
        states = gather(self._stream.state if self._stream else None)
        if any(state is not None for state in states):
            progress.iterator_states = list(states)

    def _open(self, data: Any, epoch: int) -> Sequence[Any] | Stream:
        batches = of_epoch(data, epoch)
        if isinstance(batches, Sequence):
            return batches
        iterator = iter(batches)
        streams = (known.stream for known in self._streams if known.stream.iterator is iterator)
        return next(streams, None) or Stream(iterator)

    def _key_of(self, data: Any) -> str:
        key = digest = None
        if self._reads:
            self._opened = opened = self._open(data, 0)
            key = next((known.key for known in self._streams if known.stream is opened), None)
            if key is None and isinstance(opened, Stream):
                digest = _digest(next(opened.read(0), None), None)
            elif not isinstance(opened, Stream):
                digest = _digest(opened[0] if opened else None, len(opened))
        keys, digests = zip(*gather((key, digest)), strict=True)
        shares = digests if self._feed == "per_process" else digests[:1]
        return keys[0] or f"{len(shares)} {hashlib.sha256(str(shares).encode()).hexdigest()[:16]}"

    def _admit(self, key: str, is_iterator: bool, progress: Progress) -> None:
        """Decides whether unknown data is the run's own under another key, or is new."""
        old = progress.data
        if old is None:
            # A checkpoint of format version 1 does not say what its data was.
            progress.data = key
        elif old.startswith(_NAMED) or not self._was_cut_off:
            return
        elif key.startswith(_NAMED) or key.split()[0] != old.split()[0]:
            # Another number of processes has other shares of the same data.
            progress.data = key
        elif not is_iterator:
            raise ValueError(
                f"This run was stopped at step {progress.step} within other data, whose first "
                "batch or length differs. Give it the same batches. If this is that data, shuffled "
                'anew, say so with a name, as in train(data, name="clicks"). If it is not, start a '
                "new folder with a WarmStart."
            )


def _digest(batch: Any, length: int | None) -> str:
    digest = hashlib.sha256(str(length).encode())
    for leaf in () if batch is None else _rows.by_path(_rows.checked(batch)[0]).values():
        for array in vars(leaf).values() if isinstance(leaf, Bags) else [leaf]:
            digest.update(b"" if array is None else np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
