"""An embedding's state: one pytree that holds every table, slot and counter."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oarlock._compat import current_trace, is_traced
from oarlock.embedding.kernels import Context, Storage
from oarlock.embedding.kernels._bits import mix


@jax.tree_util.register_pytree_with_keys_class
class State:
    """Opaque but for `step`, the number of updates so far. See `Embedding.weights`."""

    _FIELDS = ("storages", "clocks", "fences", "step", "seed")

    def __init__(
        self,
        layout: str,
        storages: list[Storage],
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

    def context(self, index: int) -> Context:
        """For a stack's kernels. `seed` is the same at every step until `step_seed` mixes it."""
        return Context(self.fences[index], self.clocks[index], self.step, self.seed)

    def note_read(self, index: int, fence: Array) -> None:
        """Make later updates of a stack wait for `fence`.

        XLA updates in place only if every read of a table is an ancestor of the write. A lookup
        returns no state that could carry this order, so it swaps the fence for an equal one that
        depends on its result. A fence from an inner transformation must not leak out of it.
        """
        if self._trace is not None and self._trace == current_trace():
            self.fences[index] = fence

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], str]:
        keys = map(jax.tree_util.GetAttrKey, self._FIELDS)
        return list(zip(keys, self.tree_flatten()[0], strict=True)), self.layout

    def tree_flatten(self) -> tuple[list[Any], str]:
        return [getattr(self, name) for name in self._FIELDS], self.layout

    @classmethod
    def tree_unflatten(cls, layout: str, children: Any) -> "State":
        return cls(layout, *children)


def step_seed(seed: Array, step: Array, index: int) -> Array:
    """Fresh rounding noise for each step and stack."""
    return mix(mix(seed + index) + step.astype(jnp.uint32))


def advance_clock(clock: Array, increment: Any) -> Array:
    """Add to a float32 (high, low) pair with Knuth's two-sum, keeping about 48 bits."""
    high, increment = clock[0], jnp.asarray(increment, jnp.float32)
    total = high + increment
    absorbed = total - high
    low = clock[1] + ((high - (total - absorbed)) + (increment - absorbed))
    high = total + low
    return jnp.stack([high, low - (high - total)])
