"""What a state counts for each keyed table: its events, and the kinds of key that it has had."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from oarlock._base.keys import KEY_TYPES, KINDS, Kind, mixed_kinds
from oarlock._base.types import HostArray
from oarlock.embedding.kernels.keys import EVENTS

#: A kind is counted once for each batch that has it.
COUNTERS = (*EVENTS, *KINDS)


def added(tallies: Array, increments: Array) -> Array:
    """Adds int32 [tables, counters] to 64-bit counters, which are kept as pairs of uint32."""
    low = tallies[..., 0] + increments.astype(jnp.uint32)
    return jnp.stack([low, tallies[..., 1] + (low < tallies[..., 0])], axis=-1)


class Tally(NamedTuple):
    """One table's counters on the host."""

    table: str
    #: By each of `COUNTERS`.
    counts: dict[str, int]

    @staticmethod
    def of(table: str, stored: HostArray) -> "Tally":
        """Reads uint32 [counters, 2], and refuses a table that has had both integers and text."""
        totals = np.ascontiguousarray(stored).view(np.uint64).ravel().tolist()
        tally = Tally(table, dict(zip(COUNTERS, totals, strict=True)))
        if tally.counts["text"] and (tally.counts["signed"] or tally.counts["unsigned"]):
            raise TypeError(mixed_kinds(f"Table {table!r} has been trained on both"))
        return tally

    @staticmethod
    def new(table: str, kind: Kind | None, keys: int) -> "Tally":
        """The counters of a table that has been given so many keys of this kind."""
        counts = dict.fromkeys(COUNTERS, 0) | {"admissions": keys}
        return Tally(table, counts if kind is None else counts | {kind: 1})

    def stored(self) -> NDArray[np.uint32]:
        """The reverse of `of`."""
        return np.array(list(self.counts.values()), np.uint64).view(np.uint32).reshape(-1, 2)

    @property
    def kind(self) -> Kind | None:
        """The kind of the table's keys, which is unsigned if any were, or None before the first."""
        return next((kind for kind in reversed(KINDS) if self.counts[kind]), None)

    def typed(self, bits: NDArray[np.uint64]) -> HostArray:
        """Keys in the type that the table was given them in, with integers widened to 64 bits."""
        return bits.view(KEY_TYPES[self.kind or "signed"])
