"""Tells one call's data from another's, so that each is trained from where the run has left it.

Each data set has a *key*, under which `Progress` keeps the position in it. That is the name that
the user gives, or else a digest of its first batch and its length.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from oarlock._base.batches import by_path, checked
from oarlock._base.types import HostArray, Json, PyTree
from oarlock.runtime.messages import gather
from oarlock.training._feed import Feed
from oarlock.training._progress import Progress
from oarlock.training._stream import Stream

#: Batches, or a function from the epoch to its batches.
Data: TypeAlias = Iterable[PyTree] | Callable[[int], Iterable[PyTree]]

_NAME_PREFIX = "name: "
#: So many unfinished iterators are kept for later calls, with the batches read ahead from each.
_MOST_STREAMS = 16


class _UnfinishedStream(NamedTuple):
    stream: Stream
    key: str


def of_epoch(data: Data, epoch: int) -> Iterable[PyTree]:
    """The batches of one epoch."""
    batches = data(epoch) if callable(data) else data
    if isinstance(batches, Mapping | np.ndarray | jax.Array) or not isinstance(batches, Iterable):
        raise TypeError(
            f"The data must be an iterable of batches, got {type(batches).__name__}. "
            "Put a single batch in a list."
        )
    return batches


def arrays_of(batch: PyTree) -> list[HostArray]:
    """All arrays of a checked batch, those in its Bags included, each contiguous."""
    return [np.ascontiguousarray(array) for array in jax.tree.leaves(list(by_path(batch).values()))]


class DataTracker:
    """Follows the data of all of a trainer's calls. All processes call its methods together.

    Args:
        feed: Which processes read what.
        was_cut_off: Whether the trainer began from a checkpoint from the middle of a call.
    """

    def __init__(self, feed: Feed, was_cut_off: bool) -> None:
        self._is_per_process = feed == "per_process"
        self._reads = feed != "broadcast" or jax.process_index() == 0
        self._was_cut_off = was_cut_off
        self._data: Data | None = None
        self._key = ""
        self._unfinished: list[_UnfinishedStream] = []
        #: The current epoch's batches, unless they are a Sequence.
        self._stream: Stream | None = None
        #: The batches of epoch 0, if they have been opened to see the first.
        self._first_epoch: Sequence[PyTree] | Stream | None = None

    def select(self, data: Data, name: str | None, progress: Progress) -> None:
        """Begin a call: make `progress` say where the run is in `data`."""
        self._first_epoch = None
        self._stream = None
        if name is not None:
            key = _NAME_PREFIX + name
        elif data is self._data and not isinstance(data, Sequence):
            # A loader may shuffle anew each time, while a list may have been refilled.
            key = self._key
        else:
            key = self._key_of(data)
        is_unknown = key != progress.data and key not in progress.other_data
        if is_unknown and self._is_current_data_by_another_key(key, data, progress):
            progress.data = key
        progress.turn_to(key)
        self._data = data
        self._key = key

    def rest_of_epoch(self, progress: Progress) -> Iterable[PyTree]:
        """The current epoch's batches that have not been trained on."""
        batches = self._first_epoch
        self._first_epoch = None
        if not self._reads:
            return ()
        if batches is None or progress.epoch > 0:
            assert self._data is not None
            batches = self._open(self._data, progress.epoch)
        if not isinstance(batches, Stream):
            return map(batches.__getitem__, range(progress.batch, len(batches)))
        self._forget(batches)
        self._unfinished.append(_UnfinishedStream(batches, self._key))
        del self._unfinished[:-_MOST_STREAMS]
        if batches.used > progress.batch:
            raise ValueError(
                f"This iterator is past batch {progress.batch}, where the run is in its epoch "
                f"{progress.epoch}, and cannot go back. Pass a new one."
            )
        batches.jump(progress.batch, self._stored_state(progress))
        self._stream = batches
        return batches.read(progress.batch)

    def note_steps(self, progress: Progress) -> None:
        """Let go of the batches that have been trained on."""
        self._was_cut_off = False
        if self._stream is not None:
            self._stream.release(progress.batch)

    def end_epoch(self, progress: Progress) -> None:
        """Move `progress` to the start of the next epoch."""
        self._forget(self._stream)
        self._stream = None
        progress.epoch += 1
        progress.batch = 0
        progress.iterator_states = []

    def store_states(self, progress: Progress) -> None:
        """Before a save, put the states of all processes' iterators into `progress`."""
        states = gather(None if self._stream is None else self._stream.state)
        if any(state is not None for state in states):
            progress.iterator_states = states

    def _stored_state(self, progress: Progress) -> Json:
        states = progress.iterator_states
        if not states:
            return None
        if not self._is_per_process:
            return states[0]
        # Another number of processes has other shares, for which these states mean nothing.
        return states[jax.process_index()] if len(states) == jax.process_count() else None

    def _forget(self, stream: Stream | None) -> None:
        self._unfinished = [known for known in self._unfinished if known.stream is not stream]

    def _open(self, data: Data, epoch: int) -> Sequence[PyTree] | Stream:
        batches = of_epoch(data, epoch)
        if isinstance(batches, Sequence):
            return batches
        iterator = iter(batches)
        for known in self._unfinished:
            if known.stream.iterator is iterator:
                return known.stream
        return Stream(iterator)

    def _key_of(self, data: Data) -> str:
        """The key of an unfinished iterator, or else the number of shares and their digest."""
        known_key = digest = None
        if self._reads:
            batches = self._first_epoch = self._open(data, 0)
            if isinstance(batches, Stream):
                keys = (known.key for known in self._unfinished if known.stream is batches)
                known_key = next(keys, None)
                if known_key is None:
                    digest = _digest(next(batches.read(0), None), None)
            else:
                digest = _digest(batches[0] if batches else None, len(batches))
        known_keys, digests = zip(*gather((known_key, digest)), strict=True)
        if known_keys[0] is not None:
            return known_keys[0]
        shares = digests if self._is_per_process else digests[:1]
        return f"{len(shares)} {hashlib.sha256(str(shares).encode()).hexdigest()[:16]}"

    def _is_current_data_by_another_key(self, key: str, data: Data, progress: Progress) -> bool:
        """Whether data with an unknown key goes on from the current position, and is not new.

        Raises:
            ValueError: The run was cut off within other data, so neither is safe to assume.
        """
        current = progress.data
        if current is None:
            # A checkpoint of format version 1 does not say what its data was.
            return True
        if current.startswith(_NAME_PREFIX) or not self._was_cut_off:
            return False
        # A name vouches for the data, and another number of processes has other shares of it.
        if key.startswith(_NAME_PREFIX) or key.split()[0] != current.split()[0]:
            return True
        if isinstance(data, Iterator):
            return False
        raise ValueError(
            f"This run was stopped at step {progress.step} within other data, whose first "
            "batch or length differs. Give it the same batches. If this is that data, shuffled "
            'anew, say so with a name, as in train(data, name="clicks"). If it is not, start a '
            "new folder with a WarmStart."
        )


def _digest(first_batch: PyTree, length: int | None) -> str:
    digest = hashlib.sha256(str(length).encode())
    if first_batch is not None:
        for array in arrays_of(checked(first_batch)[0]):
            digest.update(array.tobytes())
    return digest.hexdigest()
