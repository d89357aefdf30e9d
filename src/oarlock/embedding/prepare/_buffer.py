"""Keeps all arrays of a batch in one buffer, so that the batch moves to a device in one transfer.

A transfer has a fixed cost that is far above that of copying a batch's smaller arrays. The buffer
is of int32 words, and a `Span` stands in a pytree for each array that lies in it.
"""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from oarlock._base.types import PyTree

#: XLA on a CPU takes over a NumPy array without a copy if it starts at a multiple of this.
_ALIGNMENT_BYTES = 64


@jax.tree_util.register_static
@dataclass(frozen=True)
class Span:
    """Where an array of int32 or float32 lies in a buffer. As a pytree it has no leaves."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


def lay_out(arrays: PyTree) -> tuple[PyTree, int]:
    """Returns a span for each leaf that has a shape and a dtype, and the words that all take."""
    leaves, treedef = jax.tree.flatten(arrays)
    spans = []
    size = 0
    for leaf in leaves:
        spans.append(Span(size, leaf.shape, leaf.dtype))
        size = spans[-1].stop
    return jax.tree.unflatten(treedef, spans), size


def new_buffer(size: int) -> NDArray[np.int32]:
    """Allocates `size` words on the host, which are not initialised."""
    padded = np.empty(size + _ALIGNMENT_BYTES // 4, np.int32)
    start = -padded.ctypes.data % _ALIGNMENT_BYTES // 4
    return padded[start : start + size]


def join(arrays: PyTree) -> tuple[PyTree, NDArray[np.int32]]:
    """Copies NumPy arrays into a new buffer. Returns their spans, and the buffer."""
    spans, size = lay_out(arrays)
    words = [array.ravel().view(np.int32) for array in jax.tree.leaves(arrays)]
    return spans, np.concatenate(words, out=new_buffer(size))


# It is compiled so that a call outside `jit` is one program.
@jax.jit
def read_spans(tree: PyTree, buffer: Array) -> PyTree:
    """Replaces each span in a pytree by its array. Any first axes of the buffer lead each array."""

    def read(node: Span | Array) -> Array:
        if not isinstance(node, Span):
            return node
        words = lax.slice_in_dim(buffer, node.start, node.stop, axis=-1)
        return words.reshape(*buffer.shape[:-1], *node.shape).view(node.dtype)

    return jax.tree.map(read, tree, is_leaf=lambda node: isinstance(node, Span))
