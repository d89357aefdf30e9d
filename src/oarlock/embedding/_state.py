"""An embedding's state: one pytree that holds every table, slot and counter."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from oarlock._base.types import PyTree
from oarlock._compat import current_trace, is_traced
from oarlock.embedding.kernels import Context
from oarlock.embedding.kernels.bits import mix


@jax.tree_util.register_pytree_with_keys_class
class State:
    """The values of an `Embedding`. Users read only `step`, and the rest through its methods.

    Attributes:
        layout: A digest of how the tables are stacked and sharded, which is static under `jit`.
        storages: The arrays of each stack, as a `Storage` or a `KeyedStorage`.
        clocks: For each stack with l2, the sum of `l2 * learning_rate` over all steps so far.
        fences: For each stack, the zero that orders its update after its lookups.
        step: The int32 number of updates so far.
        seed: A uint32 from which the rounding noise of 16-bit tables and the first values of
            admitted keys are derived.
    """

    _FIELDS = ("storages", "clocks", "fences", "step", "seed")

    def __init__(
        self,
        layout: str,
        storages: list[PyTree],
        clocks: list[Array | None],
        fences: list[Array],
        step: Array,
        seed: Array,
    ) -> None:
        self.layout = layout
        self.storages = storages
        self.clocks = clocks
        self.fences = fences
        self.step = step
        self.seed = seed
        self._trace = current_trace() if is_traced(step) else None

    def lookup_context(self, stack: int) -> Context:
        """Returns the scalars that go with the storage of the stack with this index."""
        return Context(self.fences[stack], self.clocks[stack], self.step, self.seed)

    def update_context(self, stack: int) -> Context:
        """Like `lookup_context`, with fresh rounding noise for this step and this stack."""
        seed = mix(mix(self.seed + stack) + self.step.astype(jnp.uint32))
        return self.lookup_context(stack)._replace(seed=seed)

    def record_read(self, stack: int, fence: Array) -> None:
        """Makes later updates of a stack wait for the lookup that returned `fence`.

        XLA updates in place only if every read of a table is an ancestor of the write. A lookup
        returns no state that could carry this order, so this swaps the stack's fence for an equal
        one that depends on the lookup's result.
        """
        # A fence from an inner transformation must not leak out of it.
        if self._trace is not None and self._trace == current_trace():
            self.fences[stack] = fence

    def tree_flatten(self) -> tuple[list[PyTree], str]:
        return [getattr(self, name) for name in self._FIELDS], self.layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], str]:
        return [(GetAttrKey(name), getattr(self, name)) for name in self._FIELDS], self.layout

    @classmethod
    def tree_unflatten(cls, layout: str, children: Iterable[PyTree]) -> "State":
        return cls(layout, *children)


def advance_clock(clock: Array, increment: ArrayLike) -> Array:
    """Adds to a number that is kept as a float32 (high, low) pair, with about 48 bits.

    A single float32 would be 1% off after a million steps. Knuth's two-sum recovers what each
    addition rounds away, and the low part collects it.
    """
    high = clock[0]
    increment = jnp.asarray(increment, jnp.float32)
    total = high + increment
    absorbed = total - high
    low = clock[1] + ((high - (total - absorbed)) + (increment - absorbed))
    high = total + low
    return jnp.stack([high, low - (high - total)])
