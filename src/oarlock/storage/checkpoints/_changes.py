"""Finds the rows that have changed since the last checkpoint, by a digest that it keeps of each.

This costs a pass over the state at each save, and nothing in a step. It looks at stored bits, so it
holds for any array and any optimizer, and decay that is pending is no change.

A save takes files over from the checkpoint before the last, so the checkpoints form two alternating
*chains*. Neighbours then share no file, and one damaged file cannot spoil both of the latest two.
"""

import concurrent.futures
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base import remote
from oarlock._base.arithmetic import ceil_div
from oarlock._base.types import HostArray
from oarlock.runtime import heartbeat
from oarlock.storage.checkpoints._disk import as_bytes
from oarlock.storage.checkpoints._format import (
    MANIFEST,
    Checkpoint,
    Part,
    Piece,
    PieceEntry,
    has_files,
    index_of,
)
from oarlock.storage.regions import Index

#: A chain has at most this many checkpoints. The next one is written whole and starts a new chain.
WHOLE_EVERY = 20
#: A piece is written whole if its patches would together have more than this share of its rows.
_MOST_PATCHED = 0.5
#: A piece that is smaller than this is always written whole.
_SMALL_PIECE_BYTES = 2**14
#: So is a piece whose rows are larger than this.
_LARGE_ROW_BYTES = 2**16
_DIGEST_BYTES = 8

_Key = tuple[str, Index]


def digest_bytes(shape: tuple[int, ...], itemsize: int) -> int:
    """The most memory that tracking an array takes: a digest and one bit for each row."""
    rows = math.prod(shape[:1])
    return rows * min(_DIGEST_BYTES, math.prod(shape[1:]) * itemsize) + ceil_div(rows, 8)


class _Saved(NamedTuple):
    """A checkpoint that a save can build on."""

    path: remote.Location
    depth: int
    entries: dict[_Key, PieceEntry]


class Changes:
    """Knows what this process's pieces were at the latest checkpoints, which a save builds on.

    Attributes:
        depth: The `Checkpoint.depth` of the save that `parts` was last called for.
    """

    def __init__(self) -> None:
        self.depth = 0
        #: The last two checkpoints, or as many of them as are known, with the older one first.
        self._saved: list[_Saved] = []
        #: While a save is under way, the checkpoint before it. A failed save thus forgets both.
        self._previous: list[_Saved] = []
        self._digests: dict[_Key, HostArray] = {}
        #: A bit for each row, which is set if the row differs between the last two checkpoints.
        self._changed_before: dict[_Key, NDArray[np.uint8]] = {}

    def start_from(self, checkpoint: Checkpoint, pieces: Sequence[Piece]) -> None:
        """Build on a checkpoint from which these pieces have just been restored.

        Nothing is known of the other chain, so the next save starts that chain anew.
        """
        self._saved = []
        self.parts(pieces, chains=1)
        self.note_saved(checkpoint.path, checkpoint.depth, checkpoint.pieces)

    def parts(self, pieces: Sequence[Piece], chains: Literal[1, 2]) -> list[Part]:
        """What to write of each piece. Unless `note_saved` follows, the next saves are whole.

        Args:
            pieces: This process's pieces of the state.
            chains: 2 to build on the checkpoint before the last, or 1 to build on the last.
        """
        base = self._base(chains)
        self.depth = 0 if base is None else base.depth + 1
        self._previous, self._saved = self._saved[-1:], []

        def part(piece: Piece) -> Part:
            values = piece.values
            if values.nbytes < _SMALL_PIECE_BYTES or values[:1].nbytes > _LARGE_ROW_BYTES:
                return Part(piece)
            key = piece.array.name, piece.where
            rows = self._changed_rows(key, values, chains)
            heartbeat.busy()
            if base is None or rows is None or key not in base.entries:
                return Part(piece)
            entry = base.entries[key]
            patched = len(rows) + sum(patch["rows"] for patch in entry["patches"])
            if patched > _MOST_PATCHED * len(values):
                return Part(piece)
            if not has_files(base.path, entry, piece.array):
                return Part(piece)
            return Part(piece, rows, base.path, entry)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(part, pieces))

    def note_saved(self, path: remote.Location, depth: int, entries: Sequence[PieceEntry]) -> None:
        """Say where the pieces of the last call of `parts` are stored now."""
        by_key = {(entry["array"], index_of(entry)): entry for entry in entries}
        self._saved = [*self._previous, _Saved(path, depth, by_key)]

    def _base(self, chains: int) -> _Saved | None:
        """The checkpoint to take files over from, or None if this save has to be whole."""
        latest = self._saved[-chains:]
        if len(latest) < chains or latest[0].depth + 1 >= WHOLE_EVERY:
            return None
        # If the last checkpoint has been deleted, the base would become this save's neighbour.
        if not all(remote.exists(remote.join(saved.path, MANIFEST)) for saved in latest):
            return None
        return latest[0]

    def _changed_rows(self, key: _Key, values: HostArray, chains: int) -> NDArray[np.uint32] | None:
        """Digest a piece, and return the rows changed since `chains` saves ago, if known."""
        old_digests = self._digests.get(key)
        self._digests[key] = _digests_of(values)
        if old_digests is None:
            return None
        is_changed = old_digests != self._digests[key]
        changed_before = self._changed_before.get(key)
        self._changed_before[key] = np.packbits(is_changed)
        if chains == 2:
            if changed_before is None:
                return None
            is_changed |= np.unpackbits(changed_before, count=len(values)).view(bool)
        return np.flatnonzero(is_changed).astype(np.uint32)


def _digests_of(values: HostArray) -> HostArray:
    """A number for each row. Two rows that differ share it with a chance of at most 2^-33.

    It is the sum of the row's words times random 64-bit factors, which for all but a change in the
    words' highest bits is nearer to 2^-64. A row that is as short as a digest is its own.
    """
    rows = as_bytes(values).reshape(len(values), -1)
    row_bytes = rows.shape[1]
    if row_bytes in (1, 2, 4, _DIGEST_BYTES):
        return rows.view(f"u{row_bytes}").ravel().copy()
    words = rows.view(f"u{math.gcd(row_bytes, 4)}")
    return np.einsum("rw,w->r", words, _factors(words.shape[1]), dtype=np.uint64)


@functools.cache
def _factors(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
