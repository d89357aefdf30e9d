"""One checkpoint on disk: named arrays in checksummed pieces, and a manifest that lists them."""

import contextlib
import errno
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock._base import remote
from oarlock._base.checks import check_format_version
from oarlock._base.files import naming, replacing
from oarlock.runtime import heartbeat
from oarlock.storage.checkpoints._disk import as_bytes, tensorstore_errno
from oarlock.storage.regions import Index, Named, overlap

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_READ_BYTES = 2**27


class DamagedError(ValueError):
    """A checkpoint's files are not as they were written."""


class Piece(NamedTuple):
    array: Named
    where: Index
    values: NDArray[Any]


def write_pieces(folder: str | Path, process: int, pieces: Sequence[Piece]) -> list[dict[str, Any]]:
    """Returns their entries for the manifest."""
    from oarlock.storage.checkpoints import _orbax

    if pieces:
        with remote.uploading(part_of(folder, process)) as part:
            _orbax.save(part, {str(i): p.values for i, p in enumerate(pieces)})
    return [
        {"array": array.name, "index": [(r.start, r.stop, r.step) for r in index]}
        | {"process": process, "key": str(i), "crc32c": _checksum(values)}
        for i, (array, index, values) in enumerate(pieces)
    ]


def write_manifest(
    folder: str | Path, arrays: Iterable[Named], pieces: list[dict[str, Any]], notes: dict[str, Any]
) -> None:
    described = {a.name: {"shape": a.shape, "dtype": a.dtype.name} for a in arrays}
    contents = {"format_version": FORMAT_VERSION, "arrays": described, "pieces": pieces} | notes
    text = json.dumps(contents)
    with (
        remote.uploading(remote.join(folder, MANIFEST)) as path,
        replacing(path) as partial,
        partial.open("w") as file,
    ):
        file.write(json.dumps({"crc32": zlib.crc32(text.encode()), "contents": contents}))
        file.flush()
        os.fsync(file.fileno())


def part_of(folder: str | Path, process: int) -> str | Path:
    return remote.join(folder, f"process-{process}")


class Checkpoint:
    """One whose manifest has been read and checked."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        try:
            manifest = json.loads(remote.read(remote.join(path, MANIFEST)))
            contents = manifest["contents"]
            if zlib.crc32(json.dumps(contents).encode()) != manifest["crc32"]:
                raise ValueError
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise self._damaged(f"{MANIFEST} is missing, cut off or changed") from None
        check_format_version(path, contents.pop("format_version"), FORMAT_VERSION)
        self.arrays = {
            name: Named(name, tuple(array["shape"]), jnp.dtype(array["dtype"]))
            for name, array in contents.pop("arrays").items()
        }
        self.pieces: list[dict[str, Any]] = contents.pop("pieces")
        #: What the trainer stored besides arrays.
        self.notes: dict[str, Any] = contents

    def read(self, names: Iterable[str]) -> dict[str, NDArray[Any]]:
        arrays = [self.arrays[name] for name in names]
        targets = [
            Piece(array, array.whole, np.empty(array.shape, array.dtype)) for array in arrays
        ]
        self.read_into(targets)
        return {target.array.name: target.values for target in targets}

    def read_into(self, targets: Iterable[Piece]) -> None:
        """Fill in their values, reading only the pieces that they overlap, and each once."""
        by_name = defaultdict(list)
        for target in targets:
            by_name[target.array.name].append(target)
        wanted = []
        for piece in self.pieces:
            found = [(t, overlap(_index(piece), t.where)) for t in by_name[piece["array"]]]
            if uses := [(target.values, *slices) for target, slices in found if slices]:
                wanted.append((piece, uses))
        loaded = self._load([piece for piece, _ in wanted])
        for (_, uses), values in zip(wanted, loaded, strict=True):
            for out, theirs, ours in uses:
                out[ours] = values[theirs]

    def _load(self, pieces: list[dict[str, Any]]) -> Iterator[NDArray[Any]]:
        for group in self._groups(pieces):
            loaded = self._load_part(group[0]["process"], {piece["key"] for piece in group})
            for piece in group:
                values, array = loaded[piece["key"]], self.arrays[piece["array"]]
                if not (
                    isinstance(values, np.ndarray)
                    and values.dtype == array.dtype
                    and values.shape == tuple(map(len, _index(piece)))
                    and _checksum(values) == piece["crc32c"]
                ):
                    raise self._damaged(f"{array.name!r} does not match its checksum")
                yield values
            heartbeat.busy()

    def _load_part(self, process: int, keys: set[str]) -> dict[str, NDArray[Any]]:
        from oarlock.storage.checkpoints import _orbax

        def is_needed(name: str) -> bool:
            return "/" not in name or name.partition("/")[0] in keys

        # A store that is out of reach is no damage, and must not send the run back a step.
        with (
            contextlib.suppress(FileNotFoundError),
            remote.fetched(part_of(self.path, process), is_needed) as folder,
        ):
            with contextlib.suppress(Exception):  # Orbax raises this very class, among others.
                return _orbax.load(folder, keys)
            # Its errors do not tell damage from a failing disk, but the system's own do.
            _read_through(folder, is_needed)
            try:
                return _orbax.load(folder, keys)
            except (MemoryError, PermissionError):
                raise
            except Exception as error:
                _raise_if_from_the_system(error, folder)
                raise self._damaged(f"a file in {folder.name} is missing or unreadable") from error
        raise self._damaged(f"process-{process} is missing")

    def _groups(self, pieces: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
        """Runs of one process's pieces, small enough to hold at once."""
        group: list[dict[str, Any]] = []
        size = 0
        for piece in pieces:
            if group and (size >= _READ_BYTES or piece["process"] != group[0]["process"]):
                yield group
                group, size = [], 0
            group.append(piece)
            itemsize = self.arrays[piece["array"]].dtype.itemsize
            size += itemsize * int(np.prod(list(map(len, _index(piece)))))
        if group:
            yield group

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self.path} is damaged: {cause}.")


def _read_through(folder: Path, is_needed: Callable[[str], bool]) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and is_needed(path.relative_to(folder).as_posix()):
            with naming(path), path.open("rb") as file:
                while file.read(_READ_BYTES // 16):
                    heartbeat.busy()


def _raise_if_from_the_system(error: BaseException, folder: Path) -> None:
    """Raises the system's error behind `error`, unless it says that a file is missing."""
    cause: BaseException | None = error
    while cause is not None:
        number = tensorstore_errno(cause) or getattr(cause, "errno", None)
        if number not in (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
            raise OSError(number, os.strerror(number or 0), str(folder)) from error
        cause = cause.__cause__


def _index(piece: dict[str, Any]) -> Index:
    return tuple(range(*bounds) for bounds in piece["index"])


def _checksum(values: NDArray[Any]) -> int:
    return int(google_crc32c.value(as_bytes(values)))
