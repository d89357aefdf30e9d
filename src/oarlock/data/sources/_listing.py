"""Lists the files that a name stands for: a file, a folder or a pattern, on disk or in a store."""

import contextlib
import glob
import itertools
import os
import posixpath
import urllib.parse
from pathlib import Path
from typing import NamedTuple

import fsspec

from oarlock._base import remote

#: The folders of these formats keep the files of removed rows, and have a log that says which.
_LOGGED_FORMATS = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "metadata/version-hint.text": "Iceberg",
}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class DataFile(NamedTuple):
    """A file to read.

    Attributes:
        name: Its path or URL.
        depth: How many of the folders above it lie within what the user has named.
    """

    name: str
    depth: int = 0

    def partition(self, depth: int | None = None) -> dict[str, str | None]:
        """Returns the values that folders such as city=Oslo give, of the last `depth` or of all."""
        folders = self.name.split("/")[:-1]
        values: dict[str, str | None] = {}
        for folder in folders if depth is None else folders[len(folders) - depth :]:
            key, is_partition, value = map(urllib.parse.unquote, folder.partition("="))
            if key and is_partition:
                values[key] = None if value == _NULL_PARTITION else value
        return values


def list_files(name: str) -> list[DataFile]:
    """Returns the one file of that name, or the sorted files of a folder or a pattern."""
    is_remote = remote.is_remote(name)
    if not is_remote and Path(name).exists() and not Path(name).is_dir():
        return [DataFile(name)]
    store, path = remote.filesystem(name) if is_remote else (fsspec.filesystem("file"), name)
    # The round trip spells the path in the way that `find` spells its results.
    path = fsspec.core.strip_protocol(store.unstrip_protocol(path)).rstrip("/")
    with remote.reaching(name) if is_remote else contextlib.nullcontext():
        is_folder = store.isdir(path)
        # In a store, the empty key that marks a folder may pass for a file of that name.
        if store.isfile(path) and (not is_folder or store.size(path)):
            return [DataFile(name)]
        base = path
        while not is_folder and glob.has_magic(base):
            base = posixpath.dirname(base)
        roots = [path] if is_folder else store.glob(path)
        files = [file for root in roots for file in store.find(root) if _is_data(file, root)]
        if not files:
            raise ValueError(f"There is no file {'in ' if roots else ''}{name}.")
        _refuse_logged_table(store, base, name)

    spell = store.unstrip_protocol if is_remote else os.path.relpath
    return [
        DataFile(spell(file), file.removeprefix(base).strip("/").count("/"))
        for file in sorted(files)
    ]


def _is_data(file: str, root: str) -> bool:
    """Leaves out folders' markers, and the likes of the _SUCCESS and .crc files of Spark."""
    parts = [*file.removeprefix(root).split("/"), posixpath.basename(file)]
    return not file.endswith("/") and not any(part.startswith((".", "_")) for part in parts)


def _refuse_logged_table(store: fsspec.AbstractFileSystem, folder: str, name: str) -> None:
    parts = itertools.dropwhile(lambda part: "=" in part, reversed(folder.split("/")))
    table = "/".join(reversed(list(parts)))
    for log, table_format in _LOGGED_FORMATS.items():
        if store.exists(f"{table}/{log}"):
            raise ValueError(
                f"{name} belongs to a table of {table_format}'s format, whose files include rows "
                "that have been removed. Export its current rows as Parquet, or in Python pass "
                "them as an Arrow stream."
            )
