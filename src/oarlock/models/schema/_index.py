"""Finds text in a large vocabulary. Arrow's `index_in` would hash all of it anew in each call."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.bags import positions
from oarlock.data.cells import Integers, text_buffers

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_HASH = np.uint64(2**64 - 1)
#: Only so many bytes of a value are hashed, which bounds the passes over a chunk.
_HASHED_BYTES = 256


class TextIndex:
    """A hash table of distinct `values`, built and searched with whole-array operations.

    The hashes are kept sorted. A directory by their leading bits says where to start looking, and
    has at least twice as many entries as there are values, so a search takes very few steps.
    """

    def __init__(self, values: pa.Array) -> None:
        hashes = _hash(values)
        self._values = values
        self._order = np.argsort(hashes).astype(np.int32)
        # The last entry ends every search.
        self._sorted_hashes = np.append(hashes[self._order], _MAX_HASH)
        bits = len(values).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        counts = np.bincount((hashes >> self._shift).astype(np.intp), minlength=2**bits)
        self._directory = (counts.cumsum() - counts).astype(np.int32)

    def find(self, text: pa.Array) -> NDArray[np.int32]:
        """Returns the position of each among the values, or -1. A null finds a null."""
        hashes = _hash(text)
        cursors = self._directory.take((hashes >> self._shift).astype(np.intp)).astype(np.intp)
        behind = np.flatnonzero(self._sorted_hashes.take(cursors) < hashes)
        while len(behind):
            cursors[behind] += 1
            behind = behind[self._sorted_hashes.take(cursors[behind]) < hashes[behind]]
        has_hash = self._sorted_hashes.take(cursors) == hashes
        found = np.where(has_hash, self._order.take(cursors, mode="clip"), np.int32(-1))

        is_equal = pc.equal(self._values.take(np.maximum(found, 0)), text).fill_null(False)
        is_collision = has_hash & ~is_equal.to_numpy(zero_copy_only=False)
        if is_collision.any():
            found[is_collision] = self._resolve(text.filter(is_collision), hashes[is_collision])
        return found

    def _resolve(self, text: pa.Array, hashes: NDArray[np.uint64]) -> Integers:
        """Compares the text with all the values that have one of its hashes."""
        distinct = np.unique(hashes)
        starts = self._sorted_hashes[:-1].searchsorted(distinct, "left")
        ends = self._sorted_hashes[:-1].searchsorted(distinct, "right")
        candidates = self._order[positions(starts, ends - starts)]
        matches = pc.index_in(text, self._values.take(candidates)).fill_null(-1)
        return np.append(candidates, -1)[matches]


def _hash(text: pa.Array) -> NDArray[np.uint64]:
    """Hashes all values at once, eight bytes at a time."""
    data, offsets = text_buffers(text)
    # With a stride of one byte, element i is the word that starts at byte i.
    words = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=1)
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    lengths[pc.is_null(text).to_numpy(zero_copy_only=False)] = 0
    hashes = lengths.astype(np.uint64)
    for done in range(0, min(lengths.max(initial=0), _HASHED_BYTES), 8):
        unfinished = np.flatnonzero(lengths > done) if done else slice(None)
        # The shift drops the bytes that belong to the next value.
        spare_bits = 8 * np.maximum(done + 8 - lengths[unfinished], 0)
        word = words[starts[unfinished] + done] << spare_bits.view(np.uint64)
        hashes[unfinished] = (hashes[unfinished] ^ word ^ (word >> np.uint64(32))) * _MULTIPLIER
    return hashes
