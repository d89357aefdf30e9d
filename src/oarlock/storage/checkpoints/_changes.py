"""Finds the rows that have changed since the last checkpoint, by a digest that it keeps of each.

This costs a pass over the state at each save, and nothing in a step. It looks at stored bits, so it
holds for any array and any optimizer, and decay that is pending is no change.
"""

import concurrent.futures
import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock._base import remote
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

#: Of so many checkpoints in a row, at least one takes no file over from the one before.
WHOLE_EVERY = 20
#: A piece is written whole if its patches would together have more than this share of its rows.
_MOST_PATCHED = 0.5
#: A piece is always written whole if it is smaller than the one, or a row is larger than the other.
_SMALL_PIECE_BYTES = 2**14
_LARGE_ROW_BYTES = 2**16
_DIGEST_BYTES = 8

_Key = tuple[str, Index]


def digest_bytes(shape: tuple[int, ...], itemsize: int) -> int:
    """The most memory that the digests of an array take."""
    return math.prod(shape[:1]) * min(_DIGEST_BYTES, math.prod(shape[1:]) * itemsize)


class Changes:
    """Knows what this process's pieces were at one checkpoint, which a save can then build on.

    Attributes:
        path: That checkpoint's folder, or None if the next save has to be whole.
        depth: How many checkpoints lie between it and the last whole one, itself included.
    """

    def __init__(self) -> None:
        self.path: remote.Location | None = None
        self.depth = 0
        self._entries: dict[_Key, PieceEntry] = {}
        self._digests: dict[_Key, HostArray] = {}

    def start_from(self, checkpoint: Checkpoint, pieces: Sequence[Piece]) -> None:
        """Build on a checkpoint from which these pieces have just been restored."""
        self.path = None
        self.parts(pieces)
        self.note_saved(checkpoint.path, checkpoint.depth, checkpoint.pieces)

    def parts(self, pieces: Sequence[Piece]) -> list[Part]:
        """What to write of each piece. Unless `note_saved` follows, the next save is whole."""
        path, self.path = self.path, None
        if path is None or not remote.exists(remote.join(path, MANIFEST)):
            path = None
        self.depth = 0 if path is None else (self.depth + 1) % WHOLE_EVERY

        def part(piece: Piece) -> Part:
            values = piece.values
            if values.nbytes < _SMALL_PIECE_BYTES or values[:1].nbytes > _LARGE_ROW_BYTES:
                return Part(piece)
            key = piece.array.name, piece.where
            old = self._digests.get(key)
            new = self._digests[key] = _digests_of(values)
            heartbeat.busy()
            entry = self._entries.get(key)
            if path is None or not self.depth or old is None or entry is None:
                return Part(piece)
            rows = np.flatnonzero(old != new).astype(np.uint32)
            patched = len(rows) + sum(patch["rows"] for patch in entry["patches"])
            if patched > _MOST_PATCHED * len(values) or not has_files(path, entry, piece.array):
                return Part(piece)
            return Part(piece, rows, path, entry)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(part, pieces))

    def note_saved(self, path: remote.Location, depth: int, entries: Sequence[PieceEntry]) -> None:
        """Say where the pieces of the last call of `parts` are stored now."""
        self._entries = {(entry["array"], index_of(entry)): entry for entry in entries}
        self.depth = depth
        self.path = path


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
