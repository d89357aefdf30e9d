"""Reads batches on a thread of its own, ahead of the steps that use them."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Self, TypeVar

import jax

from oarlock._base.types import Json, PyTree
from oarlock._compat import default_device
from oarlock.runtime.messages import Channel, gather

_Batch = TypeVar("_Batch")
#: A source that never returns must not hold up whoever closes the prefetcher.
_CLOSE_WAIT_S = 2
#: One message tells of at most so many batches, which have at most this size together.
_MAX_BATCHES_PER_MESSAGE = 16
_MAX_BYTES_PER_MESSAGE = 2**24


class Prefetcher(Generic[_Batch]):
    """An iterator over `batches`, of which a thread keeps up to `depth` ready.

    The thread has the caller's default device, and a channel of its own to the other processes.
    An error in it is raised once, with its traceback, after the batches that came before it. Use
    the prefetcher in a `with` block, or `close` it. That also closes `upstream`, which are those
    that `batches` reads from.
    """

    def __init__(
        self,
        batches: Iterable[_Batch],
        depth: int = 2,
        upstream: Sequence["Prefetcher[PyTree]"] = (),
    ) -> None:
        self._depth = depth
        self._upstream = upstream
        self._ready: collections.deque[_Batch] = collections.deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._has_ended = False
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._fill,
            args=(iter(batches), Channel("infeed"), default_device()),
            name="oarlock-infeed",
            daemon=True,
        )
        self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Batch:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._has_ended or self._is_closed)
            self._changed.notify_all()
            if self._ready:
                return self._ready.popleft()
            error = self._error
            self._error = None
        if error is None or self._is_closed:
            raise StopIteration
        raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def has_next(self) -> bool:
        """Wait until it is known whether a batch is still to come, or an error in its place."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._has_ended)
            return bool(self._ready) or self._error is not None

    def take_ready(self) -> list[_Batch]:
        """Wait for a batch, and take all that are ready. At the end there are none."""
        taken = list(itertools.islice(self, 1))
        with self._changed:
            taken += self._ready
            self._ready.clear()
            self._changed.notify_all()
        return taken

    def put_back(self, batches: list[_Batch]) -> None:
        """Make these the next batches, in this order."""
        with self._changed:
            self._ready.extendleft(reversed(batches))

    def set_depth(self, depth: int) -> None:
        """Keep this many batches ready from now on."""
        with self._changed:
            self._depth = depth
            self._changed.notify_all()

    def close(self) -> None:
        """End the thread, and drop the batches that are ready."""
        with self._changed:
            self._is_closed = True
            self._ready.clear()
            self._changed.notify_all()
        for prefetcher in self._upstream:
            prefetcher.close()
        self._thread.join(timeout=_CLOSE_WAIT_S)

    def _fill(self, batches: Iterator[_Batch], channel: Channel, device: jax.Device) -> None:
        try:
            with channel.used(), jax.default_device(device):
                for batch in batches:
                    with self._changed:
                        if not self._is_closed:
                            self._ready.append(batch)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: len(self._ready) < self._depth)
                        if self._is_closed:
                            return
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()


def gather_each(
    batches: Prefetcher[_Batch], describe: Callable[[_Batch], Json]
) -> Iterator[tuple[_Batch, list[Json]]]:
    """Each batch, with what every process says of its own. All must have equally many.

    A round of messages costs milliseconds, so each tells of all the batches that are ready. It
    waits for no more than one, since a source may be slow.
    """
    while ready := batches.take_ready():
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(ready[0]))
        batches.set_depth(min(_MAX_BYTES_PER_MESSAGE // (size + 1) + 1, _MAX_BATCHES_PER_MESSAGE))
        by_process = gather(list(map(describe, ready)))
        by_batch = list(map(list, zip(*by_process, strict=False)))
        batches.put_back(ready[len(by_batch) :])
        yield from zip(ready, by_batch, strict=False)
