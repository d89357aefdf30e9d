"""A prepared batch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from oarlock._base.types import PyTree
from oarlock.embedding.prepare._buffer import read_spans


class FeatureShape(NamedTuple):
    """What a compiled step knows of one feature in a batch."""

    name: str
    #: The name of the table that it reads.
    table: str
    #: The shape of its vectors over all processes, without `dim`.
    shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ids:
    """A batch from `Embedding.prepare`, as a pytree.

    Users read only `sequence_lengths`, `invalid_counts` and `truncated_counts`. The other members
    are for the engines, and may change between releases.

    A batch that the host has sent to one device has a single array, `buffer`. The three members
    before it then have a `Span` in the place of each of their arrays, but for any keys.
    """

    #: For each stack, the ids as its engine packed them, or None if the batch has none for it.
    packed: list[PyTree]
    #: By the name of each sequence feature, int32 in the shape of its bags.
    lengths: PyTree
    #: int32 [features, 2]: the invalid and the truncated ids of each of `feature_names`.
    counts: PyTree
    #: int32 [words], or None if the arrays are separate.
    buffer: jax.Array | None
    #: For each stack, its features in the order in which they are packed.
    features: tuple[tuple[FeatureShape, ...], ...] = field(metadata={"static": True})
    #: A digest of the features and stacks of the `Embedding` that prepared it.
    layout: str = field(metadata={"static": True})

    @property
    def sequence_lengths(self) -> dict[str, jax.Array]:
        """By the name of each sequence feature, how many positions of each sequence hold an id."""
        return dict(self._read(self.lengths))

    @property
    def invalid_counts(self) -> dict[str, jax.Array]:
        """By feature name, how many ids lay outside their table."""
        return self._counts_in(column=0)

    @property
    def truncated_counts(self) -> dict[str, jax.Array]:
        """By feature name, how many ids were cut off sequences."""
        return self._counts_in(column=1)

    @property
    def feature_names(self) -> list[str]:
        """The features that the batch has, stack by stack."""
        return [feature.name for features in self.features for feature in features]

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The first axes that stacking several batches has added, or () for a single batch."""
        return self.counts.shape[:-2] if self.buffer is None else self.buffer.shape[:-1]

    def of_stack(self, index: int) -> PyTree:
        """Returns the arrays that the engine of the stack with this index has packed."""
        return self._read(self.packed[index])

    def _read(self, tree: PyTree) -> PyTree:
        return tree if self.buffer is None or not tree else read_spans(tree, self.buffer)

    def _counts_in(self, column: int) -> dict[str, jax.Array]:
        counts = self._read(self.counts)
        return {name: counts[..., row, column] for row, name in enumerate(self.feature_names)}
