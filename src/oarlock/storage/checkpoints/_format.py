"""One checkpoint's files: a file of raw bytes for each piece, and the manifest that lists them."""

import concurrent.futures
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import google_crc32c
import jax.numpy as jnp
import numpy as np

from oarlock._base import remote, sealed
from oarlock._base.checks import check_format_version
from oarlock._base.files import naming, replacing, sync
from oarlock._base.types import HostArray, JsonObject
from oarlock.runtime import heartbeat
from oarlock.storage.checkpoints import _version_1
from oarlock.storage.checkpoints._disk import as_bytes, write_durably
from oarlock.storage.regions import Index, Named, overlap

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
#: So many pieces are read or written at once, which also bounds the memory for them.
_FILES_AT_ONCE = 4


class DamagedError(ValueError):
    """A checkpoint's files are not as they were written."""


class Piece(NamedTuple):
    """The values of `array[where]`."""

    array: Named
    where: Index
    values: HostArray


class PieceEntry(TypedDict):
    """What the manifest says of a piece."""

    array: str
    #: The start, stop and step along each axis.
    index: list[tuple[int, int, int]]
    #: Its path within the checkpoint.
    file: str
    crc32c: int


def write_pieces(
    folder: remote.Location, process: int, pieces: Sequence[Piece]
) -> list[PieceEntry]:
    """Write one process's pieces into a checkpoint's folder, and return their entries."""
    is_local = not remote.is_remote(folder)

    def write(number: int, piece: Piece) -> PieceEntry:
        data = as_bytes(piece.values)
        checksum = int(google_crc32c.value(data))
        # With its checksum in its name, a piece cannot be overwritten with other values, as by
        # a run that was frozen while another took over its folder.
        file = f"process-{process}/{number}-{checksum:08x}"
        if is_local:
            path = Path(folder, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, data)
        else:
            remote.write(remote.join(folder, file), data.tobytes())
        heartbeat.busy()
        index = [(axis.start, axis.stop, axis.step) for axis in piece.where]
        return PieceEntry(array=piece.array.name, index=index, file=file, crc32c=checksum)

    with concurrent.futures.ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        entries = list(pool.map(write, range(len(pieces)), pieces))
    if entries and is_local:
        sync(Path(folder, entries[0]["file"]).parent)
    return entries


def write_manifest(
    folder: remote.Location,
    arrays: Iterable[Named],
    pieces: list[PieceEntry],
    notes: JsonObject,
    *,
    replace: bool = False,
) -> None:
    """Write the file that makes a folder of pieces a checkpoint.

    Args:
        folder: The checkpoint's.
        arrays: All stored arrays.
        pieces: The entries of all processes' pieces.
        notes: Whatever else the trainer stores.
        replace: Whether an object store may have a manifest there already.
    """
    described = {array.name: {"shape": array.shape, "dtype": array.dtype.name} for array in arrays}
    contents = {"format_version": FORMAT_VERSION, "arrays": described, "pieces": pieces} | notes
    data = json.dumps({"crc32": sealed.checksum(contents), "contents": contents}).encode()
    file = remote.join(folder, MANIFEST)
    if not remote.is_remote(file):
        with replacing(Path(file)) as partial:
            partial.write_bytes(data)
            sync(partial)
    elif replace:
        remote.write(file, data)
    else:
        remote.create(file, data)


class Checkpoint:
    """A checkpoint whose manifest has been read and checked. Pieces are checked as they are read.

    Attributes:
        path: Its folder, which may be a URL.
        arrays: The stored arrays by name, without their values.
        pieces: The manifest's entry for each piece.
        notes: What the trainer stored besides arrays.

    Raises:
        DamagedError: The manifest is missing or changed.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = path
        contents = self._read_manifest()
        version = contents.pop("format_version")
        check_format_version(path, version, FORMAT_VERSION)
        if version == 1:
            contents = _version_1.upgraded(contents)
        self.arrays = {
            name: Named(name, tuple(array["shape"]), jnp.dtype(array["dtype"]))
            for name, array in contents.pop("arrays").items()
        }
        self.pieces: list[PieceEntry] = contents.pop("pieces")
        self.notes: JsonObject = contents

    def read(self, names: Iterable[str]) -> dict[str, HostArray]:
        """These arrays, whole."""
        arrays = [self.arrays[name] for name in names]
        targets = [
            Piece(array, array.whole, np.empty(array.shape, array.dtype)) for array in arrays
        ]
        self.read_into(targets)
        return {target.array.name: target.values for target in targets}

    def read_into(self, targets: Iterable[Piece]) -> None:
        """Fill in the targets' values. Only the pieces that they overlap are read, each once."""
        targets_by_array = defaultdict(list)
        for target in targets:
            targets_by_array[target.array.name].append(target)

        def copy_to_targets(entry: PieceEntry) -> None:
            values = None
            for target in targets_by_array[entry["array"]]:
                shared = overlap(_index_of(entry), target.where)
                if shared is None:
                    continue
                if values is None:
                    values = self._read_piece(entry)
                in_piece, in_target = shared
                target.values[in_target] = values[in_piece]

        wanted = [entry for entry in self.pieces if entry["array"] in targets_by_array]
        with concurrent.futures.ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(copy_to_targets, wanted))

    def _read_manifest(self) -> JsonObject:
        try:
            manifest = json.loads(self._read_file(MANIFEST))
            if sealed.checksum(manifest["contents"]) == manifest["crc32"]:
                return manifest["contents"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            pass
        raise self._damaged(f"{MANIFEST} is missing, cut off or changed")

    def _read_piece(self, entry: PieceEntry) -> HostArray:
        array = self.arrays[entry["array"]]
        try:
            data = self._read_file(entry["file"])
        except FileNotFoundError:
            raise self._damaged(f"{entry['file']} is missing") from None
        if google_crc32c.value(data) != entry["crc32c"]:
            raise self._damaged(f"{array.name!r} does not match its checksum")
        heartbeat.busy()
        return np.frombuffer(data, array.dtype).reshape([len(axis) for axis in _index_of(entry)])

    def _read_file(self, name: str) -> bytes:
        """A failing disk or store is no damage: it gets a second try, and then its own error."""
        file = remote.join(self.path, name)
        try:
            return remote.read(file)
        except OSError:
            with naming(file):
                return remote.read(file)

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self.path} is damaged: {cause}.")


def _index_of(entry: PieceEntry) -> Index:
    return tuple(range(*bounds) for bounds in entry["index"])
