"""Runs a compiled function on any number of rows, with only a few compiled shapes."""

from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base.types import PyTree

LARGEST = 4096
_CHUNK_SIZES = (1, 8, 64, 512, LARGEST)


def by_chunks(
    run: Callable[[NDArray[np.intp]], PyTree], rows: int, smallest: int = 1, max_rows: int = LARGEST
) -> PyTree:
    """Call `run` on chunks of rows, and join its results as NumPy arrays.

    A short chunk is filled up with the last row, so a row's result must not depend on the others.

    Args:
        run: Takes the numbers of a chunk's rows, and gives arrays with a row for each.
        rows: How many there are. There must be some.
        smallest: No chunk is smaller than this.
        max_rows: No chunk is larger than this, whatever `smallest` is.
    """
    largest = max(size for size in _CHUNK_SIZES if size <= max(max_rows, 1))
    wanted = min(max(rows, smallest), largest)
    size = next(size for size in _CHUNK_SIZES if size >= wanted)
    results = []
    for start in range(0, rows, size):
        chunk = np.minimum(np.arange(start, start + size), rows - 1)
        results.append(jax.tree.map(np.asarray, run(chunk)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *results)
