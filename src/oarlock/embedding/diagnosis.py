"""Finds the rows that have made a step fail, so that an error message can name them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from oarlock.embedding._embedding import Embedding
from oarlock.embedding._reading import tally
from oarlock.embedding._state import State
from oarlock.embedding.prepare import Ids
from oarlock.runtime.placing import to_host


class BadRow(NamedTuple):
    """A row of a table that holds a NaN or an infinity."""

    table: str
    #: For a table with keys, the key or its text's fingerprint.
    id: int


def rows_not_finite(
    embedding: Embedding, state: State, ids: Ids | Sequence[Ids], limit: int = 5
) -> list[BadRow]:
    """Lists the rows that a prepared batch reads and whose weights are not all finite.

    It copies the batch and its rows to the host, so it is slow and cannot be traced. With several
    processes, all must call it together, and all get the same answer.

    Args:
        embedding: What prepared the batch.
        state: The tables to look in.
        ids: A prepared batch, or micro-batches in a list or stacked along a new first axis.
        limit: The most rows to list.

    Returns:
        The first `limit` of the rows, in the order of their table's name and then their id.
    """
    batches = list(ids) if isinstance(ids, Sequence) else [ids]
    for batch in batches:
        embedding._stacks.checked_ids(batch)
    found: list[BadRow] = []
    for index, engine in enumerate(embedding._stacks.engines):
        packed = [batch.of_stack(index) for batch in batches if batch.features[index]]
        if not packed:
            continue
        packed = jax.tree.map(to_host, packed)
        for table in engine.stack.tables:
            read = np.unique(np.concatenate([engine.ids_read(part, table) for part in packed]))
            given = read
            if table.keys is not None:
                given = tally(embedding._stacks, state, table.name).typed(read.astype(np.uint64))
                read = given if given.dtype.kind == "i" else read
            weights = np.asarray(embedding.weights(state, table.name, given))
            is_bad = ~np.isfinite(weights).all(axis=1)
            found += [BadRow(table.name, row) for row in read[is_bad][:limit].tolist()]
    return sorted(found)[:limit]
