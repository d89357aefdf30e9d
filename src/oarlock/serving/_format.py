"""An export's folder: a description, the weights, and the dense part as StableHLO."""

import contextlib
import json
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

from oarlock import _remote
from oarlock._checks import check_format_version
from oarlock._compat import without_source_locations
from oarlock._files import naming, replacing

#: An export of one's own model has not changed since version 1, and so still says that.
NEWEST_VERSION = 3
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

    def take(self, ids: NDArray[Any]) -> NDArray[np.float32]:
        rows = self.values[ids].astype(np.float32, copy=False)
        return rows if self.scales is None else rows * self.scales[ids][..., None]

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


def check_unused(path: _remote.Location) -> None:
    if _remote.names(path) or Path(path).is_file():
        raise ValueError(f"{path} already exists and is not an empty folder. Choose another.")


def write(
    location: _remote.Location,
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
    serialized = program.serialize()
    head = {"format_version": 1, "jax": jax.__version__}
    checksums = {
        "params": {name: _crc32(arrays[name]) for name in params},
        "program": zlib.crc32(serialized),
    }
    with _remote.uploading(location) as path:
        _write_files(path, {**head, **checksums, **description}, arrays, bytes(serialized))


def _write_files(path: Path, description: Any, arrays: dict[str, Any], serialized: bytes) -> None:
    path.mkdir(parents=True, exist_ok=True)
    try:
        with naming(path):
            (path / _PROGRAM).write_bytes(serialized)
        safetensors.numpy.save_file(arrays, path / _WEIGHTS)
        # safetensors lets only the owner read, and a server seldom runs as the trainer did.
        shutil.copymode(path / _PROGRAM, path / _WEIGHTS)
        # Last, because it is what makes the folder an export.
        with replacing(path / DESCRIPTION) as partial:
            partial.write_text(json.dumps(description))
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}.") from None
    finally:
        for name in () if (path / DESCRIPTION).exists() else (_PROGRAM, _WEIGHTS):
            (path / name).unlink(missing_ok=True)


class Export:
    def __init__(self, path: Path, name: _remote.Location) -> None:
        self.path, self._name = path, name
        if not (path / DESCRIPTION).is_file():
            raise ValueError(
                f"{name} is no export: it has no {DESCRIPTION}. Make one with `oarlock export`."
            )
        with self.reading():
            self.description: dict[str, Any] = json.loads((path / DESCRIPTION).read_bytes())
            version = self.description["format_version"]
        check_format_version(name, version, NEWEST_VERSION)
        with self.reading():
            self._arrays = _mapped(path / _WEIGHTS)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (
            FileNotFoundError,
            LookupError,
            TypeError,
            ValueError,
            safetensors.SafetensorError,
        ) as error:
            cause = str(error).partition("\n")[0][:200]
            raise ValueError(f"{self._name} is damaged ({cause}). Export it again.") from None

    def table(self, name: str) -> Rows:
        return Rows(self._arrays[f"table/{name}/weights"], self._arrays.get(f"table/{name}/scales"))

    def params(self) -> dict[str, NDArray[Any]]:
        for name, checksum in self.description["params"].items():
            if _crc32(self._arrays[name]) != checksum:
                raise ValueError(f"{name!r} does not match its checksum")
        return {name: self._arrays[name] for name in self.description["params"]}

    def program(self) -> jax.export.Exported:
        data = bytearray((self.path / _PROGRAM).read_bytes())
        if zlib.crc32(data) != self.description["program"]:
            raise ValueError(f"{_PROGRAM} does not match its checksum")
        try:
            program = jax.export.deserialize(data)
            program.mlir_module()
        except Exception as error:  # of whichever parser gives up first
            raise ValueError(
                f"jax {jax.__version__} cannot read {_PROGRAM}, from jax {self.description['jax']}"
            ) from error
        return program


def _crc32(array: NDArray[Any]) -> int:
    return zlib.crc32(array.tobytes())


def _mapped(path: Path) -> dict[str, NDArray[Any]]:
    # The library checks the file, but it can only copy arrays out of it.
    with safetensors.safe_open(path, "numpy"):
        data = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: data[start:][slice(*entry["data_offsets"])]
        .view(jnp.dtype(_DTYPES[entry["dtype"]]))
        .reshape(entry["shape"])
        for name, entry in header.items()
    }
