"""Reads a table from an export's weights files, of which the later ones may only change rows."""

import json
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike, NDArray

from oarlock._base.types import HostArray
from oarlock.storage.exports._files import (
    CHANGED,
    CLOCK,
    IDS,
    KEYS,
    REMOVED,
    WEIGHTS_PART,
    array_name,
)
from oarlock.storage.exports._mapping import MappedFile
from oarlock.storage.exports._rows import ROW_PARTS, Rows, positions_in

#: From the names in a safetensors file to NumPy's.
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


class Layer:
    """One safetensors file. It has the header's size, the header, and the data.

    Attributes:
        file: Its bytes.
        arrays: Unchecked views of its arrays, by name.
    """

    def __init__(self, file: MappedFile) -> None:
        self.file = file
        header_end = 8 + int.from_bytes(file.copy(file.data[:8]).tobytes(), "little")
        header = json.loads(file.copy(file.data[8:header_end]).tobytes())
        header.pop("__metadata__", None)
        self.arrays: dict[str, HostArray] = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            data = file.data[header_end + start : header_end + end]
            self.arrays[name] = data.view(jnp.dtype(_DTYPES[entry["dtype"]])).reshape(
                entry["shape"]
            )

    def copy(self, name: str) -> HostArray:
        """A checked copy of an array."""
        return self.file.copy(self.arrays[name])


class _Moves:
    """Says where each row of a table is, among the rows of all of its layers in turn.

    Args:
        ids: Rising ids. Any other is at its own position.
        positions: Where those are.
    """

    def __init__(self, ids: NDArray[np.intp], positions: NDArray[np.intp]) -> None:
        self._ids = ids
        self._positions = positions

    def locate(self, ids: HostArray) -> HostArray:
        if not len(self._ids):
            return ids
        found = np.searchsorted(self._ids, ids).clip(max=len(self._ids) - 1)
        return np.where(self._ids[found] == ids, self._positions[found], ids)


class LayeredArray:
    """A `RowArray` whose rows stay in their files, and are checked as they are read."""

    def __init__(self, sources: Sequence[tuple[Layer, str]], moves: _Moves, rows: int) -> None:
        self._sources = [(layer.file, layer.arrays[name]) for layer, name in sources]
        self._moves = moves
        self._starts = np.cumsum([0, *(len(array) for _, array in self._sources)])
        _, first = self._sources[0]
        self.shape = (rows, *first.shape[1:])
        self.dtype = first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, ids: HostArray | slice) -> HostArray:
        if isinstance(ids, slice):
            ids = np.arange(*ids.indices(len(self)))
        if len(self._sources) == 1:
            ((file, array),) = self._sources
            return file.rows(array, ids)
        positions = self._moves.locate(ids)
        layers = np.searchsorted(self._starts, positions, side="right") - 1
        result = np.empty((*ids.shape, *self.shape[1:]), self.dtype)
        for layer in np.flatnonzero(np.bincount(layers.ravel())).tolist():
            is_here = layers == layer
            file, array = self._sources[layer]
            result[is_here] = file.rows(array, positions[is_here] - self._starts[layer])
        return result

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self[:], dtype)


def table_in(layers: Sequence[Layer], table: str) -> Rows:
    """A table as the last of these layers leaves it.

    Raises:
        LookupError: None of them has the table whole.
    """

    def name(part: str) -> str:
        return array_name(table, part)

    first = [n for n, layer in enumerate(layers) if name(WEIGHTS_PART) in layer.arrays][-1]
    base, *patches = layers[first:]
    rows = len(base.arrays[name(WEIGHTS_PART)])
    keys = base.copy(name(KEYS)) if name(KEYS) in base.arrays else None
    # These are the ids or the keys of the rows that have been located so far, and their positions.
    known = np.empty(0, np.uint64) if keys is None else keys
    positions = np.arange(len(known))
    end = rows
    for patch in patches:
        changed = patch.copy(name(CHANGED + IDS))
        gone = changed if keys is None else np.concatenate([changed, patch.copy(name(REMOVED))])
        # The extra flag is for what is not among `known`.
        stays = np.ones(len(known) + 1, bool)
        stays[positions_in(known, gone)] = False
        stays = stays[:-1]
        known, positions = known[stays], positions[stays]
        places = np.searchsorted(known, changed)
        known = np.insert(known, places, changed)
        positions = np.insert(positions, places, end + np.arange(len(changed)))
        end += len(patch.arrays[name(CHANGED + WEIGHTS_PART)])

    if keys is None:
        moves = _Moves(known.astype(np.intp), positions)
        rows = max(rows, int(known.max(initial=0)) + 1)
    else:
        # Every layer ends with the shared row.
        keys, rows = known, len(known) + 1
        moves = _Moves(np.arange(rows), np.append(positions, np.int64(end - 1)))
    arrays = {
        field: LayeredArray(
            [(base, name(part)), *((x, name(CHANGED + part)) for x in patches)], moves, rows
        )
        for field, part in ROW_PARTS.items()
        if name(part) in base.arrays
    }
    clock = layers[-1].copy(name(CLOCK)) if "stamps" in arrays else None
    return Rows(**arrays, keys=keys, clock=clock)
