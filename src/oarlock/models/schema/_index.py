"""Finds text in a large vocabulary, and finds the repeats in a long array of text.

Arrow's `index_in` would hash the whole vocabulary anew in each call. Its hash tables also take one
value at a time, and so wait for memory far longer than whole-array operations do.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.bags import positions
from oarlock.data.cells import Integers, Mask, text_buffers

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_HASH = np.uint64(2**64 - 1)
_WORD_BYTES = 8
#: Only so many bytes of a value are hashed, which bounds the passes over a chunk.
_HASHED_BYTES = 256
#: Hashing takes many passes, and so many values stay in the CPU's cache between them.
_CACHED_VALUES = 2**14


class _HashedText(NamedTuple):
    text: pa.Array
    hashes: NDArray[np.uint64]
    #: In bytes, and -1 for a null.
    lengths: NDArray[np.int32]


class TextIndex:
    """A hash table of distinct `values`, built and searched with whole-array operations.

    The hashes are kept sorted. A directory by their leading bits says where to start looking, and
    has at least twice as many entries as there are values, so a search takes very few steps.
    """

    def __init__(self, values: pa.Array) -> None:
        self._values = _hash(values)
        hashes = self._values.hashes
        self._order = np.argsort(hashes).astype(np.int32)
        # The last entry ends every search.
        self._sorted_hashes = np.append(hashes[self._order], _MAX_HASH)
        bits = len(values).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        counts = np.bincount((hashes >> self._shift).astype(np.intp), minlength=2**bits)
        self._directory = (counts.cumsum() - counts).astype(np.int32)

    def find(self, text: pa.Array) -> NDArray[np.int32]:
        """Returns the position of each among the values, or -1. A null finds a null."""
        asked = _hash(text)
        hashes = asked.hashes
        cursors = self._directory.take((hashes >> self._shift).astype(np.intp)).astype(np.intp)
        behind = np.flatnonzero(self._sorted_hashes.take(cursors) < hashes)
        while len(behind):
            cursors[behind] += 1
            behind = behind[self._sorted_hashes.take(cursors[behind]) < hashes[behind]]
        has_hash = self._sorted_hashes.take(cursors) == hashes
        found = np.where(has_hash, self._order.take(cursors, mode="clip"), np.int32(-1))

        is_collision = _are_collisions(asked, self._values, found, has_hash)
        if is_collision.any():
            found[is_collision] = self._resolve(text.filter(is_collision), hashes[is_collision])
        return found

    def _resolve(self, text: pa.Array, hashes: NDArray[np.uint64]) -> Integers:
        """Compares the text with all the values that have one of its hashes."""
        distinct = np.unique(hashes)
        starts = self._sorted_hashes[:-1].searchsorted(distinct, "left")
        ends = self._sorted_hashes[:-1].searchsorted(distinct, "right")
        candidates = self._order[positions(starts, ends - starts)]
        matches = pc.index_in(text, self._values.text.take(candidates)).fill_null(-1)
        return np.append(candidates, np.int64(-1))[matches]


def representatives(text: pa.Array) -> Integers:
    """Returns, for each element, the position of an equal one. Equal elements get the same one."""
    parts = (text.slice(start, _CACHED_VALUES) for start in range(0, len(text) + 1, _CACHED_VALUES))
    _, hashes, lengths = zip(*map(_hash, parts), strict=True)
    hashed = _HashedText(text, np.concatenate(hashes), np.concatenate(lengths))
    bits = len(text).bit_length() + 1
    slots = (hashed.hashes >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(2**bits, np.int32)
    table[slots] = np.arange(len(text), dtype=np.int32)
    found = table.take(slots).astype(np.intp)

    # A few values have lost their slot to another one, and Arrow groups those.
    has_hash = hashed.hashes.take(found) == hashed.hashes
    lost = np.flatnonzero(~has_hash | _are_collisions(hashed, hashed, found, has_hash))
    groups = text.take(lost).dictionary_encode(null_encoding="encode").indices.to_numpy()
    table[groups] = lost
    found[lost] = table.take(groups)
    return found


def _are_collisions(
    asked: _HashedText, known: _HashedText, found: Integers, has_hash: Mask
) -> Mask:
    """Returns which of `asked` have the hash of `known[found]`, and yet are another text."""
    differs = known.lengths.take(found) != asked.lengths
    # Each step of the hash can be undone, so values of one word and of one length never collide.
    long = np.flatnonzero(has_hash & ~differs & (asked.lengths > _WORD_BYTES))
    if len(long):
        differs[long] = pc.not_equal(known.text.take(found[long]), asked.text.take(long))
    return has_hash & differs


def _hash(text: pa.Array) -> _HashedText:
    """Hashes all values at once, a word at a time."""
    data, offsets = text_buffers(text)
    # With a stride of one byte, element i is the word that starts at byte i.
    words = np.ndarray(len(data) + 1, "<u8", data + bytes(_WORD_BYTES), strides=1)
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    if text.null_count:
        lengths[text.is_null().to_numpy(zero_copy_only=False)] = -1
    hashes = lengths.astype(np.uint64)
    # Empty values take the first step too, so that their hash does not depend on their neighbours.
    for done in range(0, min(lengths.max(initial=1), _HASHED_BYTES), _WORD_BYTES):
        unfinished = np.flatnonzero(lengths > done) if done else slice(None)
        # The shift drops the bytes that belong to the next value.
        spare_bits = 8 * np.maximum(done + _WORD_BYTES - lengths[unfinished], 0)
        word = words[starts[unfinished] + done] << spare_bits.view(np.uint64)
        hashes[unfinished] = (hashes[unfinished] ^ word ^ (word >> np.uint64(32))) * _MULTIPLIER
    return _HashedText(text, hashes, lengths.astype(np.int32))
