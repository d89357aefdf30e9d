"""One checkpoint's files: raw bytes for each piece and each patch, and the manifest of them."""

import concurrent.futures
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

import google_crc32c
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock._base import remote, sealed
from oarlock._base.checks import check_format_version
from oarlock._base.files import naming, replacing, sync
from oarlock._base.types import HostArray, JsonObject
from oarlock.runtime import heartbeat
from oarlock.storage.checkpoints import _version_1
from oarlock.storage.checkpoints._disk import aligned_bytes, as_bytes, write_durably
from oarlock.storage.regions import Index, Named, overlap

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
#: So many pieces are read or written at once, which also bounds the memory for them.
FILES_AT_ONCE = 4


class DamagedError(ValueError):
    """A checkpoint's files are not as they were written."""


class Piece(NamedTuple):
    """The values of `array[where]`."""

    array: Named
    where: Index
    values: HostArray


class PatchEntry(TypedDict):
    """What the manifest says of a patch. Its file has rows, and then their uint32 positions."""

    file: str
    crc32c: int
    rows: int


class PieceEntry(TypedDict):
    """What the manifest says of a piece."""

    array: str
    #: The start, stop and step along each axis.
    index: list[tuple[int, int, int]]
    #: Its path within the checkpoint.
    file: str
    crc32c: int
    #: They replace rows of that file, in this order.
    patches: list[PatchEntry]


class Part(NamedTuple):
    """What a save has to write of a piece: all of it, or some rows on top of earlier files."""

    piece: Piece
    #: The positions of the rows that have changed, or None for the whole piece.
    rows: NDArray[np.uint32] | None = None
    #: With `rows`, the checkpoint that has the earlier files, and its entry for the piece.
    source: remote.Location | None = None
    earlier: PieceEntry | None = None
    #: A copy of the file's contents. Without it they are taken from the piece's values.
    data: NDArray[np.uint8] | None = None

    @property
    def file_bytes(self) -> int:
        values = self.piece.values
        return values.nbytes if self.rows is None else len(self.rows) * (values[:1].nbytes + 4)

    @property
    def values(self) -> HostArray:
        """The values that go into the file."""
        values = self.piece.values
        if self.data is None:
            return values if self.rows is None else values[self.rows]
        shape = values.shape if self.rows is None else (len(self.rows), *values.shape[1:])
        return self.data[: math.prod(shape) * values.itemsize].view(values.dtype).reshape(shape)

    def copied(self) -> "Part":
        """The same part, which no longer reads the piece's values."""
        if self.data is not None:
            return self
        data = aligned_bytes(self.file_bytes)
        copy = self._replace(data=data)
        np.copyto(copy.values, self.values)
        if self.rows is not None:
            data[len(data) - self.rows.nbytes :] = as_bytes(self.rows)
        return copy


def write_parts(
    folder: remote.Location, process: int, step: int, parts: Mapping[int, Part]
) -> list[PieceEntry]:
    """Write some of a process's parts, by their numbers, and return the entries of their pieces."""
    is_local = not remote.is_remote(folder)

    def write_file(number: int, part: Part) -> tuple[str, int]:
        data = part.copied().data
        assert data is not None
        checksum = int(google_crc32c.value(data))
        # With its checksum in its name, a piece cannot be overwritten with other values, as by
        # a run that was frozen while another took over its folder. The step keeps it apart from
        # the files that are taken over.
        file = f"process-{process}/{number}-{checksum:08x}-{step}"
        if is_local:
            path = Path(folder, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, data)
        else:
            remote.write(remote.join(folder, file), data.tobytes())
        return file, checksum

    def write(number: int, part: Part) -> PieceEntry:
        heartbeat.busy()
        if part.rows is None:
            file, checksum = write_file(number, part)
            index = [(axis.start, axis.stop, axis.step) for axis in part.piece.where]
            name = part.piece.array.name
            return PieceEntry(array=name, index=index, file=file, crc32c=checksum, patches=[])
        assert part.source is not None and part.earlier is not None
        for file in files_of(part.earlier):
            remote.share(remote.join(part.source, file), remote.join(folder, file))
        entry = part.earlier.copy()
        if len(part.rows):
            file, checksum = write_file(number, part)
            patch = PatchEntry(file=file, crc32c=checksum, rows=len(part.rows))
            entry["patches"] = [*entry["patches"], patch]
        return entry

    with concurrent.futures.ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        entries = list(pool.map(write, parts.keys(), parts.values()))
    if is_local:
        for parent in {Path(folder, file).parent for entry in entries for file in files_of(entry)}:
            sync(parent)
    return entries


def files_of(entry: PieceEntry) -> list[str]:
    """The paths of a piece's files within its checkpoint."""
    return [entry["file"], *(patch["file"] for patch in entry["patches"])]


def has_files(folder: remote.Location, entry: PieceEntry, array: Named) -> bool:
    """Whether a piece's files on a disk are all there and have their sizes. A store is trusted."""
    if remote.is_remote(folder):
        return True
    rows, *others = map(len, index_of(entry))
    row_bytes = math.prod(others) * array.dtype.itemsize
    sizes = [rows * row_bytes, *(patch["rows"] * (row_bytes + 4) for patch in entry["patches"])]
    try:
        return [Path(folder, file).stat().st_size for file in files_of(entry)] == sizes
    except OSError:
        return False


def write_manifest(
    folder: remote.Location,
    arrays: Iterable[Named],
    pieces: list[PieceEntry],
    depth: int,
    notes: JsonObject,
    *,
    replace: bool = False,
) -> None:
    """Write the file that makes a folder of pieces a checkpoint.

    Args:
        folder: The checkpoint's.
        arrays: All stored arrays.
        pieces: The entries of all processes' pieces.
        depth: As `Checkpoint.depth`.
        notes: Whatever else the trainer stores.
        replace: Whether an object store may have a manifest there already.
    """
    described = {array.name: {"shape": array.shape, "dtype": array.dtype.name} for array in arrays}
    contents = {"format_version": FORMAT_VERSION, "arrays": described, "pieces": pieces}
    contents |= {"depth": depth, **notes}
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
        depth: Its position in its chain, which is 0 if it took no file over from another.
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
        for entry in self.pieces:
            entry.setdefault("patches", [])
        self.depth: int = contents.pop("depth", 0)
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
                shared = overlap(index_of(entry), target.where)
                if shared is None:
                    continue
                if values is None:
                    values = self._read_piece(entry)
                in_piece, in_target = shared
                target.values[in_target] = values[in_piece]

        wanted = [entry for entry in self.pieces if entry["array"] in targets_by_array]
        with concurrent.futures.ThreadPoolExecutor(FILES_AT_ONCE) as pool:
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
        shape = [len(axis) for axis in index_of(entry)]
        values = np.frombuffer(self._read_checked(array, entry), array.dtype).reshape(shape)
        if not entry["patches"]:
            return values
        values = values.copy()
        # NumPy moves a row several times as quickly if it is a single element.
        row = np.dtype((np.void, values[:1].nbytes))
        rows = as_bytes(values).view(row)
        for patch in entry["patches"]:
            data = self._read_checked(array, patch)
            count = patch["rows"]
            positions = np.frombuffer(data, np.uint32, count, offset=count * row.itemsize)
            rows[positions] = np.frombuffer(data, row, count)
        return values

    def _read_checked(self, array: Named, entry: PieceEntry | PatchEntry) -> bytes:
        try:
            data = self._read_file(entry["file"])
        except FileNotFoundError:
            raise self._damaged(f"{entry['file']} is missing") from None
        if google_crc32c.value(data) != entry["crc32c"]:
            raise self._damaged(f"{array.name!r} does not match its checksum")
        heartbeat.busy()
        return data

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


def index_of(entry: PieceEntry) -> Index:
    return tuple(range(*bounds) for bounds in entry["index"])
