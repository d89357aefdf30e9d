"""Opens an export, and refuses any part of it that is not as it was written."""

import contextlib
import functools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import safetensors

from oarlock._base import remote
from oarlock._base.checks import check_format_version
from oarlock._base.sealed import unsealed
from oarlock._base.types import HostArray
from oarlock.storage.exports._files import (
    CHANGED,
    DESCRIPTION,
    FORMAT_VERSION,
    PROGRAM,
    WEIGHTS,
    WEIGHTS_PART,
    array_name,
    earlier_file,
)
from oarlock.storage.exports._layers import Layer, table_in
from oarlock.storage.exports._mapping import MappedFile
from oarlock.storage.exports._rows import Rows

#: From this version on, every byte is under a checksum.
_FIRST_SEALED_VERSION = 3


class _RefusedError(ValueError):
    """An error whose message has the cause and the way out already."""


class Export:
    """An export on a local disk. Its tables are read as they are used.

    Args:
        path: The local folder.
        name: What errors call it, which is its URL if it has been fetched.

    Attributes:
        description: The contents of export.json.

    Raises:
        ValueError: The folder is no export, is damaged, or is from a newer Oarlock.
    """

    def __init__(self, path: Path, name: remote.Location) -> None:
        self.path = path
        self._name = name
        if not (path / DESCRIPTION).is_file():
            raise ValueError(
                f"{name} is no export: it has no {DESCRIPTION}. Make one with `oarlock export`."
            )
        with self.reading():
            stored = json.loads((path / DESCRIPTION).read_bytes())
            version = stored["format_version"]
        check_format_version(name, version, FORMAT_VERSION)
        with self.reading():
            self.description = unsealed(stored, is_required=version >= _FIRST_SEALED_VERSION)
            self._layers = [self._open(*file) for file in self.weights_files().items()]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Within this, a missing file, a missing key or a bad value is reported as damage."""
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

    def check_whole(self) -> None:
        """Check the parts that are otherwise checked only when they are used."""
        for layer in self._layers:
            layer.file.check_whole()
        self._serialized_program()

    def weights_files(self) -> dict[str, str | None]:
        """The checksums of each weights file by name, the oldest first. Old formats have none."""
        earlier = self.description.get("earlier", [])
        files = {earlier_file(number): checksums for number, checksums in enumerate(earlier)}
        return files | {WEIGHTS: self.description.get("weights")}

    def has_table(self, name: str) -> bool:
        """Whether this version has a table. The files that it has taken over may have others."""
        names = (array_name(name, WEIGHTS_PART), array_name(name, CHANGED + WEIGHTS_PART))
        return not self._layers[-1].arrays.keys().isdisjoint(names)

    def table(self, name: str) -> Rows:
        """A table's weights, which stay in their files."""
        return table_in(self._layers, name)

    def params(self) -> dict[str, HostArray]:
        """Checked copies of the dense part's arrays, by name."""
        listed = self.description["params"]
        params = {name: self._layers[-1].copy(name) for name in listed}
        # Versions 1 and 2 list each with a checksum of its own, and have none for the file.
        if isinstance(listed, dict):
            for name, checksum in listed.items():
                if zlib.crc32(params[name].tobytes()) != checksum:
                    raise ValueError(f"{name!r} does not match its checksum")
        return params

    def program(self) -> jax.export.Exported:
        """The dense part's program. If this JAX is too new for it, the error names one to use."""
        data = self._serialized_program()
        try:
            program = jax.export.deserialize(data)
            program.mlir_module()
        # Several parsers take part, and each has errors of its own.
        except Exception as error:
            raise _RefusedError(
                f"jax {jax.__version__} cannot read the program in {self._name}. Serve it with jax "
                f"{self.description['jax']}, which wrote it, or export it again. Its weights are "
                f"intact, and any safetensors reader opens {WEIGHTS}."
            ) from error
        return program

    def _open(self, file: str, checksums: str | None) -> Layer:
        # The library checks the file's layout, but it can only copy arrays out of it.
        with safetensors.safe_open(self.path / file, "numpy"):
            damaged = functools.partial(_damaged, self._name)
            return Layer(MappedFile(self.path / file, checksums, damaged))

    def _serialized_program(self) -> bytearray:
        data = bytearray((self.path / PROGRAM).read_bytes())
        if zlib.crc32(data) != self.description["program"]:
            raise ValueError(f"{PROGRAM} does not match its checksum")
        return data


def _damaged(name: remote.Location, cause: str) -> _RefusedError:
    return _RefusedError(f"{name} is damaged ({cause}). Export it again.")
