"""What a table kernel tells the cost model about its work, which a jaxpr does not show."""

from typing import NamedTuple


class TableCall(NamedTuple):
    """What one call of a C++ table kernel does."""

    #: Either "table_lookup" or "table_update".
    name: str
    #: For each table, its rows and the ids that it gets.
    tables: tuple[tuple[int, int], ...]
    bags: int
    dim: int
    #: The arrays in which a row is read or written, and its bytes in all of them.
    arrays: int
    row_bytes: int
    #: All of the rows, if a rule such as the non-lazy Adam writes them all.
    swept: int = 0
    #: Whether the table has an l2 penalty.
    decays: bool = False
