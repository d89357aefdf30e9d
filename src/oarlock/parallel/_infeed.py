"""Moves batches to the devices ahead of the steps that use them."""

import functools
import math
from collections.abc import Iterable
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from oarlock._base.checks import check_divides, check_integer
from oarlock._base.types import KeyPath, PyTree
from oarlock.runtime.placing import from_local
from oarlock.runtime.prefetching import Prefetcher


class Infeed:
    """An iterator over `batches`, which a thread reads and places up to `prefetch` ahead.

    An error in that thread is raised once, with its traceback, after the batches before it.
    Use it in a `with` block, or `close` it.

    Args:
        batches: Pytrees of arrays. With several processes, each gives its own share. Arrays that
            are on several devices already, such as prepared ids, stay where they are.
        mesh: None for the default device.
        specs: A `PartitionSpec`, or a pytree of them that is a prefix of a batch. The default
            splits the first axis between replicas; `P("replica", "core")` also splits the second
            between each replica's cores, and `P()` gives every device the whole.
        prefetch: How many batches wait on the devices.

    Raises:
        ValueError: On iteration, if an axis does not divide between its devices.

    Example:
        >>> import jax, numpy as np, oarlock as ol
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], "replica")
        >>> with ol.parallel.Infeed([{"x": np.ones((8, 3))}], mesh) as infeed:
        ...     for batch in infeed:
        ...         print(batch["x"].addressable_shards[0].data.shape)
        (4, 3)
    """

    def __init__(
        self,
        batches: Iterable[PyTree],
        mesh: Mesh | None = None,
        specs: PyTree = None,
        prefetch: int = 2,
    ) -> None:
        depth = check_integer("prefetch", prefetch, 1)
        if mesh is None:
            if specs is not None:
                raise ValueError("specs name the axes of a mesh. Pass one.")
            placed = map(jax.device_put, batches)
        else:
            specs = P(mesh.axis_names[0]) if specs is None else specs
            placed = map(functools.partial(_on_mesh, mesh, specs), batches)
        self._prefetcher = Prefetcher(placed, depth)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PyTree:
        return next(self._prefetcher)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the thread, and drop the batches that it has read ahead."""
        self._prefetcher.close()


def _on_mesh(mesh: Mesh, specs: PyTree, batch: PyTree) -> PyTree:
    def place(path: KeyPath, leaf: ArrayLike, spec: P) -> jax.Array:
        if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
            return leaf
        _check_splits(f"The batch{jax.tree_util.keystr(path)}", np.shape(leaf), mesh, spec)
        return from_local(leaf, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, batch, jax.tree.broadcast(specs, batch))


def _check_splits(where: str, shape: tuple[int, ...], mesh: Mesh, spec: P) -> None:
    if len(spec) > len(shape):
        raise ValueError(f"{where} has shape {shape}, too few axes for {spec}.")
    for axis, entry in enumerate(spec):
        if entry is None:
            continue
        names = (entry,) if isinstance(entry, str) else entry
        parts = math.prod(mesh.local_mesh.shape[name] for name in names)
        check_divides(f"{where}: axis {axis}", shape[axis], parts, ", or pad it")
