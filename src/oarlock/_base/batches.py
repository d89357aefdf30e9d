"""Batches on the host: pytrees whose arrays and Bags all have a first axis of rows."""

import ast
import io
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base.bags import positions, starts_of
from oarlock._base.id_checks import Bags, checked_bags, integers
from oarlock._base.trees import by_name, name_of

IDS = "ids"


def _is_leaf(node: Any) -> bool:
    """A list of numbers is an array."""
    return isinstance(node, Bags) or (
        isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))
    )


def by_path(batch: Any) -> dict[str, Any]:
    return by_name(batch, _is_leaf)


def paths(batch: Any) -> Any:
    """The same structure, with each leaf's path in its place."""
    return jax.tree.map_with_path(lambda path, _: name_of(path), batch, is_leaf=_is_leaf)


def checked(batch: Any, only: Collection[str] | None = None) -> tuple[Any, int]:
    """The batch, or `only` some paths, as NumPy arrays; and its number of rows."""
    # NumPy would make one matrix of its columns, and the loss would then fail to find them.
    if hasattr(batch, "column_names"):
        raise TypeError(
            "A batch must be made of arrays, got an Arrow table. Convert it, as in "
            'reader.map(lambda table: {"y": table["y"].to_numpy()}).'
        )
    rows: dict[str, int] = {}

    def convert(path: Any, leaf: Any) -> Any:
        if only is not None and name_of(path) not in only:
            return None
        where, is_ids = f"batch{jax.tree_util.keystr(path)}", _key(path) == IDS
        if isinstance(leaf, Bags):
            if not is_ids:
                raise TypeError(f"{where} is Bags, which belong under batch[{IDS!r}].")
            leaf = checked_bags(where, leaf)
            rows[where] = len(leaf.lengths)
            return leaf
        leaf = integers(where, leaf) if is_ids else np.asarray(leaf)
        if not is_ids:
            check_fits_jax(where, leaf)
            _check_keeps_units(where, leaf)
        if not leaf.ndim:
            raise ValueError(f"{where} is a single number. Give it a value for each row.")
        rows[where] = len(leaf)
        return leaf

    batch = jax.tree.map_with_path(convert, batch, is_leaf=_is_leaf)
    if not rows:
        raise ValueError("A batch holds no arrays.")
    (first, count), *others = rows.items()
    for where, own in others:
        if own != count:
            raise ValueError(f"{where} has {own} rows, but {first} has {count}.")
    return batch, count


def take(batch: Any, rows: NDArray[np.intp]) -> Any:
    def of_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, Bags):
            return leaf[rows]
        sizes = leaf.lengths.reshape(len(leaf.lengths), -1).sum(1)
        source = positions(starts_of(sizes)[rows], sizes[rows])
        weights = None if leaf.weights is None else leaf.weights[source]
        return Bags(leaf.values[source], leaf.lengths[rows], weights)

    return jax.tree.map(of_leaf, batch, is_leaf=_is_leaf)


def to_bytes(batch: Any) -> bytes:
    """For another process. Nothing is pickled, since the line between them is not guarded."""
    arrays: dict[str, Any] = {}

    def put(leaf: Any) -> str:
        name = str(len(arrays))
        parts = vars(leaf) if isinstance(leaf, Bags) else {"array": leaf}
        arrays.update({f"{name}.{part}": x for part, x in parts.items() if x is not None})
        return name

    skeleton = repr(jax.tree.map(put, batch, is_leaf=_is_leaf))
    try:
        ast.literal_eval(skeleton)
    except (SyntaxError, ValueError):
        raise TypeError(
            "A batch that goes to another process must be made of plain dicts, tuples and lists."
        ) from None
    np.savez(file := io.BytesIO(), allow_pickle=False, skeleton=skeleton, **arrays)
    return file.getvalue()


def from_bytes(data: bytes) -> Any:
    arrays = np.load(io.BytesIO(data))

    def get(name: str) -> Any:
        if f"{name}.array" in arrays:
            return arrays[f"{name}.array"]
        return Bags(*(arrays.get(f"{name}.{part}") for part in ("values", "lengths", "weights")))

    return jax.tree.map(get, ast.literal_eval(str(arrays["skeleton"])))


def check_fits_jax(where: str, array: NDArray[Any]) -> None:
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{where} must hold numbers, got {array.dtype}.")
    kept = jax.dtypes.canonicalize_dtype(array.dtype)
    if kept.kind in "iu" and kept != array.dtype and (array.astype(kept) != array).any():
        raise ValueError(
            f"{where} has integers that JAX would cut to {kept}. Scale them, or turn on "
            "jax_enable_x64."
        )


def _check_keeps_units(where: str, array: NDArray[Any]) -> None:
    """Any float64 is rounded a little, but a time in seconds would lose whole minutes."""
    if array.dtype != np.float64 or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return
    sizes = np.abs(array)
    # Times since 1974 lie between these. Larger numbers stand for infinity, as in a mask.
    large = array[(sizes > 2**27) & (sizes < 2**63)]
    if len(changed := large[np.abs(large.astype(np.float32) - large) >= 1]):
        raise ValueError(
            f"{where} has numbers that JAX would cut to float32, such as {changed[0]:.0f} to "
            f"{np.float32(changed[0]):.0f}. Subtract a base from times. If the digits do not "
            "matter, convert with astype(np.float32)."
        )


def _key(path: Any) -> object:
    return getattr(path[0], "key", None) if path else None
