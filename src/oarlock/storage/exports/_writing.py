"""Writes an export so that a failure or a kill leaves no export, and blocks no later one."""

import contextlib
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

from oarlock._base import remote
from oarlock._base.files import naming
from oarlock._base.sealed import sealed
from oarlock._base.types import HostArray, Json, PyTree
from oarlock._compat import without_source_locations
from oarlock.storage.exports._files import (
    DESCRIPTION,
    FORMAT_VERSION,
    PROGRAM,
    UNFINISHED,
    WEIGHTS,
)
from oarlock.storage.exports._increments import increment
from oarlock.storage.exports._mapping import checksums_of
from oarlock.storage.exports._rows import Rows

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def lowered(
    function: Callable[[PyTree, PyTree], PyTree], params: PyTree, example: PyTree
) -> jax.export.Exported:
    """`function(params, example)` for every platform, and for any number of rows in `example`."""
    (rows,) = jax.export.symbolic_shape("rows")
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example)
    with without_source_locations():
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(params, example)


def check_unused(location: remote.Location) -> None:
    """Refuse a place that has anything but what an export had written when it was killed."""
    names = remote.names(location)
    is_unfinished = UNFINISHED in names and all(map(_is_written_by_an_export, names))
    if (names and not is_unfinished) or Path(location).is_file():
        raise ValueError(f"{location} already exists and is not an empty folder. Choose another.")


def write(
    location: remote.Location,
    description: Mapping[str, Json],
    tables: Mapping[str, Rows],
    params: Mapping[str, HostArray],
    program: jax.export.Exported,
    base: remote.Location | None = None,
) -> None:
    """Write an export.

    Args:
        location: A new or empty folder.
        description: What the kind of model needs in order to load.
        tables: By table name.
        params: The dense part's arrays by name.
        program: The dense part, from `lowered`.
        base: An export from which to take over the rows that have not changed. None is the version
            before, if `location` is named by a number.

    Raises:
        ValueError: The folder is in use, the base is no export, or a weight is not finite.
    """
    check_unused(location)
    if base is not None and not remote.exists(remote.join(base, DESCRIPTION)):
        raise ValueError(f"The base {base} is no export: it has no {DESCRIPTION}.")
    arrays = {name: np.asarray(values, order="C") for name, values in params.items()}
    for name, rows in tables.items():
        _check_finite(name, rows)
    serialized = bytes(program.serialize())

    marker = remote.join(location, UNFINISHED)
    remote.write(marker, b"")
    _remove_all_but_the_marker(location)
    try:
        added = increment(location, base, tables, sum(x.nbytes for x in arrays.values()))
        with remote.uploading(location) as folder:
            _write_files(folder, arrays | added.arrays, serialized)
            checksums = checksums_of(folder / WEIGHTS)
    except OSError:
        with contextlib.suppress(OSError):
            _remove_all_but_the_marker(location)
            remote.remove_file(marker)
        raise
    contents = {
        "format_version": FORMAT_VERSION,
        "jax": jax.__version__,
        "params": list(params),
        "program": zlib.crc32(serialized),
        "weights": checksums,
        "earlier": added.earlier,
        **description,
    }
    # The description goes last, because it is what makes the folder an export.
    remote.write(remote.join(location, DESCRIPTION), sealed(contents))
    remote.remove_file(marker)


def _write_files(folder: Path, arrays: dict[str, HostArray], program: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with naming(folder):
        (folder / PROGRAM).write_bytes(program)
    try:
        safetensors.numpy.save_file(arrays, folder / WEIGHTS)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {folder}: {error}.") from None
    # safetensors lets only the owner read, and a server seldom runs as the trainer did.
    shutil.copymode(folder / PROGRAM, folder / WEIGHTS)


def _remove_all_but_the_marker(location: remote.Location) -> None:
    for name in filter(_is_written_by_an_export, remote.names(location) - {UNFINISHED}):
        remote.remove_file(remote.join(location, name))


def _is_written_by_an_export(name: str) -> bool:
    # safetensors writes to a file such as .tmpAb12Cd first, and the description to .PID.NAME.
    is_partial = name.startswith(".tmp") or name.endswith(f".{DESCRIPTION}")
    is_taken_over = re.fullmatch(r"earlier-[0-9]+\.safetensors", name) is not None
    return is_partial or is_taken_over or name in (UNFINISHED, PROGRAM, WEIGHTS, DESCRIPTION)


def _check_finite(table: str, rows: Rows) -> None:
    bad_id = rows.first_id_not_finite()
    if bad_id is None:
        return
    if rows.keys is None:
        row = f"Id {bad_id}"
    elif bad_id < len(rows.keys):
        row = f"The key with the bits {rows.keys[bad_id]:#x}"
    else:
        row = "The shared row"
    raise ValueError(
        f"{row} of the table {table!r} has a weight that is not finite, so the model is not "
        "exported. Restore an earlier checkpoint."
    )
