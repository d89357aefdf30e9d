"""Batches on the host: pytrees whose arrays and Bags all have a first axis of rows."""

from collections.abc import Collection
from typing import TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock._base.bags import Bags, positions, starts_of
from oarlock._base.id_checks import checked_bags, integers_or_text
from oarlock._base.trees import by_name, name_of
from oarlock._base.types import HostArray, KeyPath, PyTree

#: The key under which a batch that is a dict has its features' ids.
IDS = "ids"
Leaf: TypeAlias = HostArray | Bags

#: Times in seconds since 1974 lie between these. Larger numbers stand for infinity, as in a mask.
_SMALLEST_TIME = 2**27
_LARGEST_TIME = 2**63


def by_path(batch: PyTree) -> dict[str, Leaf]:
    """The batch's leaves, each under its path, such as "ids/item"."""
    return by_name(batch, _is_leaf)


def paths(batch: PyTree) -> PyTree:
    """The same structure, with each leaf's path in its place."""
    return jax.tree.map_with_path(lambda path, _: name_of(path), batch, is_leaf=_is_leaf)


def checked(batch: PyTree, only: Collection[str] | None = None) -> tuple[PyTree, int]:
    """Convert a user's batch to NumPy arrays, and count its rows.

    Args:
        batch: Its leaves are arrays, lists of numbers, or under "ids" also Bags.
        only: If given, the leaves at other paths become None.

    Raises:
        TypeError: A leaf does not hold numbers.
        ValueError: The leaves differ in their rows, or JAX would change a value.
    """
    # NumPy would make one matrix of its columns, and the loss would then fail to find them.
    if hasattr(batch, "column_names"):
        raise TypeError(
            "A batch must be made of arrays, got an Arrow table. Convert it, as in "
            'reader.map(lambda table: {"y": table["y"].to_numpy()}).'
        )
    rows_by_leaf: dict[str, int] = {}

    def convert(path: KeyPath, leaf: ArrayLike | Bags) -> Leaf | None:
        if only is not None and name_of(path) not in only:
            return None
        where = f"batch{jax.tree_util.keystr(path)}"
        holds_ids = bool(path) and getattr(path[0], "key", None) == IDS
        converted = _checked_leaf(where, leaf, holds_ids)
        rows_by_leaf[where] = len(converted.lengths if isinstance(converted, Bags) else converted)
        return converted

    batch = jax.tree.map_with_path(convert, batch, is_leaf=_is_leaf)
    if not rows_by_leaf:
        raise ValueError("A batch holds no arrays.")
    (first, expected), *others = rows_by_leaf.items()
    for where, rows in others:
        if rows != expected:
            raise ValueError(f"{where} has {rows} rows, but {first} has {expected}.")
    return batch, expected


def take(batch: PyTree, rows: NDArray[np.integer]) -> PyTree:
    """These rows of a checked batch. A row may be taken several times."""

    def take_from(leaf: Leaf) -> Leaf:
        if not isinstance(leaf, Bags):
            return leaf[rows]
        values_per_row = leaf.lengths.sum(tuple(range(1, leaf.lengths.ndim)))
        source = positions(starts_of(values_per_row)[rows], values_per_row[rows])
        weights = None if leaf.weights is None else leaf.weights[source]
        return Bags(leaf.values[source], leaf.lengths[rows], weights)

    return jax.tree.map(take_from, batch, is_leaf=_is_leaf)


def check_fits_jax(where: str, array: HostArray) -> None:
    """Refuse an array that JAX cannot hold, or whose integers it would cut to 32 bits."""
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{where} must hold numbers, got {array.dtype}.")
    kept = jax.dtypes.canonicalize_dtype(array.dtype)
    if kept.kind in "iu" and kept != array.dtype and (array.astype(kept) != array).any():
        raise ValueError(
            f"{where} has integers that JAX would cut to {kept}. Scale them, or turn on "
            "jax_enable_x64."
        )


def _is_leaf(node: object) -> bool:
    """A list of numbers counts as one array, and Bags as one leaf."""
    if isinstance(node, list):
        return all(map(np.isscalar, jax.tree.leaves(node)))
    return isinstance(node, Bags)


def _checked_leaf(where: str, leaf: ArrayLike | Bags, holds_ids: bool) -> Leaf:
    if isinstance(leaf, Bags):
        if not holds_ids:
            raise TypeError(f"{where} is Bags, which belong under batch[{IDS!r}].")
        return checked_bags(where, leaf, takes_text=True)
    if holds_ids:
        array = integers_or_text(where, leaf)
    else:
        array = np.asarray(leaf)
        check_fits_jax(where, array)
        _check_keeps_units(where, array)
    if not array.ndim:
        raise ValueError(f"{where} is a single number. Give it a value for each row.")
    return array


def _check_keeps_units(where: str, array: HostArray) -> None:
    """Any float64 is rounded a little in float32, but a time in seconds would lose minutes."""
    if array.dtype != np.float64 or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return
    magnitudes = np.abs(array)
    large = array[(magnitudes > _SMALLEST_TIME) & (magnitudes < _LARGEST_TIME)]
    changed = large[np.abs(large.astype(np.float32) - large) >= 1]
    if len(changed):
        raise ValueError(
            f"{where} has numbers that JAX would cut to float32, such as {changed[0]:.0f} to "
            f"{np.float32(changed[0]):.0f}. Subtract a base from times. If the digits do not "
            "matter, convert with astype(np.float32)."
        )
