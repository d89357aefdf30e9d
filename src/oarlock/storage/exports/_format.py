"""An export's folder: a description, the weights, and the dense part as StableHLO."""

import contextlib
import functools
import json
import operator
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from oarlock._base import remote
from oarlock._base.checks import check_format_version
from oarlock._base.files import naming
from oarlock._base.sealed import sealed, unsealed
from oarlock._compat import without_source_locations
from oarlock.storage.exports._mapping import MappedFile, checksums_of

NEWEST_VERSION = 3
#: From this version on, every byte is under a checksum.
_CHECKED_VERSION = 3
#: It is in the folder for as long as an export is being written there.
_UNFINISHED = ".unfinished-export"
DESCRIPTION, _WEIGHTS, _PROGRAM = "export.json", "weights.safetensors", "dense.stablehlo"
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}
_BLOCK_ELEMENTS = 2**22


class Rows(NamedTuple):
    """A table's weights: floats, or int8 with a scale for each row."""

    values: NDArray[Any]
    scales: NDArray[np.float32] | None = None
    #: The file that they lie in, if they are an export's.
    file: MappedFile | None = None

    def take(self, ids: NDArray[Any]) -> NDArray[np.float32]:
        read = self.file.rows if self.file else operator.getitem
        rows = read(self.values, ids).astype(np.float32, copy=False)
        return rows if self.scales is None else rows * read(self.scales, ids)[..., None]

    def in_memory(self) -> "Rows":
        if self.file is None:
            return self
        scales = None if self.scales is None else self.file.copy(self.scales)
        return Rows(self.file.copy(self.values), scales)

    def as_int8(self) -> "Rows":
        if self.scales is not None:
            return self
        values, scales = (
            np.empty(self.values.shape, np.int8),
            np.empty(len(self.values), np.float32),
        )
        size = max(1, _BLOCK_ELEMENTS // self.values.shape[1])
        for own in (slice(start, start + size) for start in range(0, len(values), size)):
            block = self.values[own].astype(np.float32)
            scales[own] = np.maximum(np.abs(block).max(1) / 127, np.finfo(np.float32).tiny)
            values[own] = np.rint(block / scales[own, None])
        return Rows(values, scales)


def lowered(function: Callable[..., Any], params: Any, example: Any) -> jax.export.Exported:
    """`function(params, example)` for every platform, and for any number of rows in `example`."""
    (rows,) = jax.export.symbolic_shape("rows")
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example)
    with without_source_locations():
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(params, example)


def check_unused(path: remote.Location) -> None:
    """The folder may hold what an export had written when it was killed."""
    names = remote.names(path)
    is_unfinished = _UNFINISHED in names and all(map(_is_ours, names))
    if (names and not is_unfinished) or Path(path).is_file():
        raise ValueError(f"{path} already exists and is not an empty folder. Choose another.")


def write(
    location: remote.Location,
    description: Mapping[str, Any],
    tables: Mapping[str, Rows],
    params: Mapping[str, NDArray[Any]],
    program: jax.export.Exported,
) -> None:
    check_unused(location)
    arrays = {name: np.asarray(x, order="C") for name, x in params.items()}
    for name, rows in tables.items():
        arrays[f"table/{name}/weights"] = np.ascontiguousarray(rows.values)
        if rows.scales is not None:
            arrays[f"table/{name}/scales"] = rows.scales
    _check_finite(arrays)
    serialized = program.serialize()
    head = {
        "format_version": NEWEST_VERSION,
        "jax": jax.__version__,
        "params": list(params),
        "program": zlib.crc32(serialized),
    }
    marker = remote.join(location, _UNFINISHED)
    remote.write(marker, b"")
    for name in remote.names(location) - {_UNFINISHED}:
        remote.remove_file(remote.join(location, name))
    try:
        with remote.uploading(location) as path:
            checksums = _write_files(path, arrays, bytes(serialized))
    except OSError:
        with contextlib.suppress(OSError):
            if remote.names(location) == {_UNFINISHED}:
                remote.remove_file(marker)
        raise
    # Last, because it is what makes the folder an export.
    contents = sealed({**head, "weights": checksums, **description})
    remote.write(remote.join(location, DESCRIPTION), contents)
    remote.remove_file(marker)


def _write_files(path: Path, arrays: dict[str, Any], serialized: bytes) -> str:
    """Returns the checksums of the weights."""
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_failure:
        for name in _PROGRAM, _WEIGHTS:
            on_failure.callback((path / name).unlink, missing_ok=True)
        with naming(path):
            (path / _PROGRAM).write_bytes(serialized)
        try:
            safetensors.numpy.save_file(arrays, path / _WEIGHTS)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}.") from None
        # safetensors lets only the owner read, and a server seldom runs as the trainer did.
        shutil.copymode(path / _PROGRAM, path / _WEIGHTS)
        on_failure.pop_all()
    return checksums_of(path / _WEIGHTS)


def _is_ours(name: str) -> bool:
    """safetensors writes to a file such as .tmpAb12Cd first."""
    is_partial = name.startswith(".tmp") or name.endswith(f".{DESCRIPTION}")
    return is_partial or name in (_UNFINISHED, _PROGRAM, _WEIGHTS, DESCRIPTION)


def _check_finite(arrays: Mapping[str, NDArray[Any]]) -> None:
    for name, values in arrays.items():
        if not name.startswith("table/") or values.dtype == np.int8:
            continue
        size = max(1, _BLOCK_ELEMENTS // values[0].size)
        for start in range(0, len(values), size):
            if not (is_finite := np.isfinite(values[start : start + size])).all():
                row, table = start + np.argwhere(~is_finite)[0, 0], name.split("/", 1)[1]
                raise ValueError(
                    f"Id {row} of the table {table.rpartition('/')[0]!r} has a weight that is not "
                    "finite, so the model is not exported. Restore an earlier checkpoint."
                )


class _RefusedError(ValueError):
    """Its message has the cause and the way out already."""


def _damaged(name: remote.Location, cause: str) -> _RefusedError:
    return _RefusedError(f"{name} is damaged ({cause}). Export it again.")


class Export:
    def __init__(self, path: Path, name: remote.Location) -> None:
        self.path, self._name = path, name
        if not (path / DESCRIPTION).is_file():
            raise ValueError(
                f"{name} is no export: it has no {DESCRIPTION}. Make one with `oarlock export`."
            )
        with self.reading():
            stored = json.loads((path / DESCRIPTION).read_bytes())
            version = stored["format_version"]
        check_format_version(name, version, NEWEST_VERSION)
        with self.reading():
            self.description = unsealed(stored, is_required=version >= _CHECKED_VERSION)
            # The library checks the file's layout, but it can only copy arrays out of it.
            with safetensors.safe_open(path / _WEIGHTS, "numpy"):
                checksums = self.description.get("weights")
                self._file = MappedFile(
                    path / _WEIGHTS, checksums, functools.partial(_damaged, name)
                )
            self._arrays = _arrays_in(self._file)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except _RefusedError:
            raise
        except (
            FileNotFoundError,
            LookupError,
            TypeError,
            ValueError,
            safetensors.SafetensorError,
        ) as error:
            raise _damaged(self._name, str(error).partition("\n")[0][:200]) from None

    def table(self, name: str) -> Rows:
        scales = self._arrays.get(f"table/{name}/scales")
        return Rows(self._arrays[f"table/{name}/weights"], scales, self._file)

    def params(self) -> dict[str, NDArray[Any]]:
        listed = self.description["params"]
        params = {name: self._file.copy(self._arrays[name]) for name in listed}
        # Versions 1 and 2 have a checksum for each of these, and none for the file.
        for name, checksum in listed.items() if isinstance(listed, dict) else ():
            if zlib.crc32(params[name].tobytes()) != checksum:
                raise ValueError(f"{name!r} does not match its checksum")
        return params

    def program(self) -> jax.export.Exported:
        data = bytearray((self.path / _PROGRAM).read_bytes())
        if zlib.crc32(data) != self.description["program"]:
            raise ValueError(f"{_PROGRAM} does not match its checksum")
        try:
            program = jax.export.deserialize(data)
            program.mlir_module()
        except Exception as error:  # of whichever parser gives up first
            raise _RefusedError(
                f"jax {jax.__version__} cannot read the program in {self._name}. Serve it with jax "
                f"{self.description['jax']}, which wrote it, or export it again. Its weights are "
                f"intact, and any safetensors reader opens {_WEIGHTS}."
            ) from error
        return program


def _arrays_in(file: MappedFile) -> dict[str, NDArray[Any]]:
    data = file.data
    start = 8 + int.from_bytes(file.copy(data[:8]).tobytes(), "little")
    header = json.loads(file.copy(data[8:start]).tobytes())
    header.pop("__metadata__", None)
    return {
        name: data[start:][slice(*entry["data_offsets"])]
        .view(jnp.dtype(_DTYPES[entry["dtype"]]))
        .reshape(entry["shape"])
        for name, entry in header.items()
    }
