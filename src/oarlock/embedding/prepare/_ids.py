"""A prepared batch."""

from dataclasses import dataclass, field
from typing import Any

import jax

#: A feature's name, and the shape of its vectors without `dim`.
Member = tuple[str, tuple[int, ...]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ids:
    """A prepared batch: an opaque pytree with three readable properties, all by feature name."""

    #: By stack, what its engine packed, or None.
    _entries: list[Any]
    _lengths: dict[str, Any]
    _counts: Any
    _members: tuple[tuple[Member, ...], ...] = field(metadata={"static": True})
    _layout: str = field(metadata={"static": True})

    @property
    def sequence_lengths(self) -> dict[str, jax.Array]:
        """For each sequence feature, how many positions of each sequence hold an id."""
        return dict(self._lengths)

    @property
    def invalid_counts(self) -> dict[str, jax.Array]:
        """How many ids lay outside their table."""
        return self._count(0)

    @property
    def truncated_counts(self) -> dict[str, jax.Array]:
        """How many ids were cut off the end of sequences."""
        return self._count(1)

    def _count(self, column: int) -> dict[str, jax.Array]:
        names = [name for members in self._members for name, _ in members]
        return {name: self._counts[..., i, column] for i, name in enumerate(names)}
