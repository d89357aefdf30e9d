"""Keeps a batch's padding from changing any result.

Where rows do not affect each other, the user's function gets the padded batch, and the padding's
results are dropped. Otherwise the batch is cut back to its real rows inside the compiled program,
which then has to be compiled for that number of rows.
"""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

from oarlock._base.types import PyTree
from oarlock.training._row_independence import rows_are_independent

#: Past this many sizes of batch, compiling for each is likely to take more time than training.
_USUAL_SIZES = 8
_WAY_OUT = 'If rows do not affect each other, or you mask them by "is_real", pass pad_batches=True.'


class PaddingPolicy:
    """Decides, on the host, whether a function may see the padding.

    Args:
        pad_batches: True if the user has promised that it may, False if it never may, and None to
            find out.
    """

    def __init__(self, pad_batches: bool | None) -> None:
        self.pad_batches = pad_batches
        self._is_harmless: dict[Hashable, bool] = {}
        self._cut_sizes: set[int] = set()

    def is_harmless(
        self,
        purpose: Hashable,
        function: Callable[[PyTree, PyTree], PyTree],
        fixed: PyTree,
        batch: PyTree,
    ) -> bool:
        """Whether padding leaves `function(fixed, batch)` alone. It is remembered by `purpose`."""
        if self.pad_batches is not None:
            return self.pad_batches
        leaves, structure = jax.tree.flatten(batch)
        key = (purpose, structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves))
        if key not in self._is_harmless:
            self._is_harmless[key] = rows_are_independent(function, fixed, batch)
        return self._is_harmless[key]

    def note_cut(self, rows: int) -> None:
        """Count a size that needs a program of its own, and say once if there are many."""
        if rows in self._cut_sizes:
            return
        self._cut_sizes.add(rows)
        if len(self._cut_sizes) == _USUAL_SIZES + 1:
            warnings.warn(
                f"The batches come in over {_USUAL_SIZES} sizes, and each is compiled anew, so "
                f"that no padding can change a result. {_WAY_OUT}",
                stacklevel=1,
            )


class RealRows:
    """Within a compiled program, cuts arrays to a batch's real rows, and pads results again.

    Args:
        is_real: The batch's mask.
        count: The number of real rows, or None to leave all arrays as they are.
    """

    def __init__(self, is_real: Array, count: int | None) -> None:
        self._count = count
        self._padded_rows = len(is_real)
        # With a share for each process, the padding is not all at the end.
        self._positions = None if count is None else jnp.flatnonzero(is_real, size=count)

    def select(self, tree: PyTree) -> PyTree:
        """The real rows of each array."""
        if self._positions is None:
            return tree
        if any(len(leaf) != self._padded_rows for leaf in jax.tree.leaves(tree)):
            raise ValueError(
                "A short batch cannot be cut to its real rows, because a feature's output_shape "
                f"has regrouped them. Give every batch the same size. {_WAY_OUT}"
            )
        return jax.tree.map(lambda leaf: leaf[self._positions], tree)

    def pad(self, tree: PyTree) -> PyTree:
        """The reverse of `select`, with zeros for the padding."""
        if self._positions is None:
            return tree

        def pad(leaf: Array) -> Array:
            zeros = jnp.zeros_like(leaf, shape=(self._padded_rows, *leaf.shape[1:]))
            return zeros.at[self._positions].set(leaf)

        return jax.tree.map(pad, tree)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Add a note to an error of a function that may count on one size of batch."""
        try:
            yield
        except Exception as error:
            if self._count is not None:
                error.add_note(f"This is a short batch of {self._count} rows. {_WAY_OUT}")
            raise
