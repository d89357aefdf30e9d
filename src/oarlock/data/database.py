"""Connections to DuckDB that stay offline, print nothing and keep within a memory limit.

DuckDB is imported only when a connection is made, since the trainer's metrics seldom need it.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def connect() -> "DuckDBPyConnection":
    """Opens a new database in memory."""
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
    return connection


@functools.cache
def shared() -> "DuckDBPyConnection":
    """Returns the process's connection for small queries. Each thread needs a cursor of it."""
    return connect()


@contextlib.contextmanager
def out_of_core() -> Iterator["DuckDBPyConnection"]:
    """Yields a connection whose sorts and groups go to disk once they outgrow a fixed memory.

    Raises:
        OSError: If the temporary folder runs out of room.
    """
    import duckdb

    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder, connect() as connection:
        connection.execute("SET memory_limit = '512MB'; SET threads = 2")
        connection.execute("SET temp_directory = $folder", {"folder": folder})
        try:
            yield connection
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            cause = str(error).partition("\n")[0]
            raise OSError(f"{cause}. Set TMPDIR to a folder with more room.") from None
