"""DuckDB, set up to stay offline, quiet and within bounds."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any


def connect() -> Any:
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
    return connection


shared = functools.cache(connect)


@contextlib.contextmanager
def out_of_core() -> Iterator[Any]:
    """A connection whose sorts and groups go to disk once they outgrow a fixed memory."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder, connect() as connection:
        connection.execute("SET memory_limit = '512MB'; SET threads = 2")
        connection.execute("SET temp_directory = $folder", {"folder": folder})
        try:
            yield connection
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            cause = str(error).partition("\n")[0]
            raise OSError(f"{cause}. Set TMPDIR to a folder with more room.") from None
