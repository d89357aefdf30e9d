"""Finds text in a large vocabulary. Arrow's `index_in` would hash all of it anew in each call."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock._base.bags import positions
from oarlock.data._cells import raw

_MULTIPLIER, _ONES = np.uint64(0x9E3779B97F4A7C15), np.uint64(2**64 - 1)
#: Only so many bytes of a value are hashed, which bounds the passes over a chunk.
_HASHED_BYTES = 256
_SIDES: Any = "left", "right"


class Index:
    def __init__(self, values: pa.Array) -> None:
        hashes = _hashes(values)
        self._values, self._order = values, np.argsort(hashes).astype(np.int32)
        self._hashes = np.append(hashes[self._order], _ONES)
        bits = len(values).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        # By a hash's leading bits, where to start looking for it.
        counts = np.bincount((hashes >> self._shift).astype(np.intp), minlength=2**bits)
        self._starts = (counts.cumsum() - counts).astype(np.int32)

    def find(self, text: pa.Array) -> NDArray[np.int32]:
        """The position of each among the values, or -1. A missing value finds a missing one."""
        hashes = _hashes(text)
        places = self._starts.take((hashes >> self._shift).astype(np.intp)).astype(np.intp)
        early = np.flatnonzero(self._hashes.take(places) < hashes)
        while len(early):
            places[early] += 1
            early = early[self._hashes.take(places[early]) < hashes[early]]
        has_hash = self._hashes.take(places) == hashes
        found = np.where(has_hash, self._order.take(places, mode="clip"), np.int32(-1))
        is_same = pc.equal(self._values.take(np.maximum(found, 0)), text).fill_null(False)
        if (is_unsure := has_hash & ~is_same.to_numpy(zero_copy_only=False)).any():
            found[is_unsure] = self._exactly(text.filter(is_unsure), hashes[is_unsure])
        return found

    def _exactly(self, text: pa.Array, hashes: NDArray[np.uint64]) -> Any:
        """Among all the values that have one of these hashes."""
        starts, ends = (self._hashes[:-1].searchsorted(np.unique(hashes), side) for side in _SIDES)
        own = self._order[positions(starts, ends - starts)]
        return np.append(own, -1)[pc.index_in(text, self._values.take(own)).fill_null(-1)]


def _hashes(text: pa.Array) -> NDArray[np.uint64]:
    data, offsets = raw(text)
    # The eight bytes from each place on.
    words = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=1)
    starts, lengths = offsets[:-1], np.diff(offsets)
    lengths[pc.is_null(text).to_numpy(zero_copy_only=False)] = 0
    hashes = lengths.astype(np.uint64)
    own: Any = slice(None)
    for done in range(0, min(lengths.max(initial=0), _HASHED_BYTES), 8):
        own = np.flatnonzero(lengths > done) if done else own
        spare_bits = 8 * np.maximum(done + 8 - lengths[own], 0)
        word = words[starts[own] + done] << spare_bits.view(np.uint64)
        hashes[own] = (hashes[own] ^ word ^ (word >> np.uint64(32))) * _MULTIPLIER
    return hashes
