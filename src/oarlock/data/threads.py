"""Puts a second core to use while data is read. Arrow and NumPy release the GIL, so threads do."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

MAX_THREADS = 8

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


def in_parallel(
    function: Callable[[_Input], _Output], items: Iterable[_Input], max_threads: int = MAX_THREADS
) -> list[_Output]:
    """Maps a function over items, such as a table's columns."""
    with ThreadPoolExecutor(min(pa.cpu_count(), max_threads)) as pool:
        return list(pool.map(function, items))


def read_ahead(items: Generator[_Output, None, None]) -> Iterator[_Output]:
    """Yields the same items, and makes each one while the one before it is used."""
    with contextlib.closing(items), ThreadPoolExecutor(1) as thread:
        # What the generator tells the user goes where the caller's notices go.
        make_next = functools.partial(contextvars.copy_context().run, next, items, None)
        coming = thread.submit(make_next)
        while True:
            item = coming.result()
            if item is None:
                return
            coming = thread.submit(make_next)
            yield item
