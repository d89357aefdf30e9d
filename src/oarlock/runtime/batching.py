"""Runs a compiled function on any number of rows, with a few compiled shapes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

LARGEST = 4096
_SIZES = (1, 8, 64, 512, LARGEST)


def by_chunks(run: Callable[[NDArray[np.intp]], Any], rows: int, smallest: int = 1) -> Any:
    """`run(positions)` over all rows, joined. A short chunk is filled up with its last row."""
    size = next(size for size in _SIZES if size >= min(max(rows, smallest), LARGEST))
    chunks = (
        np.minimum(np.arange(start, start + size), rows - 1) for start in range(0, rows, size)
    )
    results = [jax.tree.map(np.asarray, run(chunk)) for chunk in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *results)
