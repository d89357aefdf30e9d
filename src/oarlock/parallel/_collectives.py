"""Sums over replicas, for use inside `shard`, `replicate` or a `jax.shard_map`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

import jax
from jax import lax

from oarlock._base.checks import check_choice, check_optimizer
from oarlock._base.types import PyTree

if TYPE_CHECKING:
    import optax

_Tree = TypeVar("_Tree")
#: Lists of replicas' numbers.
Groups: TypeAlias = Sequence[Sequence[int]]


def cross_replica_sum(
    tree: _Tree, groups: Groups | None = None, *, axis: str | None = None
) -> _Tree:
    """Adds each array up over all replicas, or over each replica's group.

    Its gradient is the same sum. Outside `shard`, `replicate` and `jax.shard_map` there is a single
    replica, so the arrays are returned as they are.

    Args:
        tree: This replica's pytree of arrays.
        groups: Lists of one length that together hold each replica's number once, or None for a
            single group of all.
        axis: In a `jax.shard_map` of your own, the name of the replicas' mesh axis if it is not the
            first.

    Returns:
        The sums, with the structure and the shapes of `tree`.

    Raises:
        ValueError: If `groups` does not divide the replicas evenly, or `axis` is not a manual axis
            of the current mesh.

    Example:
        >>> import numpy as np
        >>> import jax
        >>> import oarlock as ol
        >>> mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "replica")
        >>> def in_pairs(x):
        ...     return ol.parallel.cross_replica_sum(x, groups=[[0, 1], [2, 3]])
        >>> ol.parallel.shard(in_pairs, mesh)(np.array([1, 2, 4, 8])).tolist()
        [3, 3, 12, 12]
    """
    axis, num_replicas = _replica_axis(axis)
    if groups is not None:
        groups = _checked_groups(groups, num_replicas)
    return tree if axis is None else lax.psum(tree, axis, axis_index_groups=groups)


@dataclass(frozen=True)
class CrossReplicaOptimizer:
    """Wraps an Optax optimizer so that it gets the mean, or the sum, of all replicas' gradients.

    Replicas that start with the same parameters then keep the same parameters.

    Attributes:
        optimizer: Anything with Optax's `init` and `update`.
        reduction: "mean" or "sum".
        groups: Lists of replicas' numbers, as for `cross_replica_sum`. Gradients are then combined
            only within each group.
        axis: In a `jax.shard_map` of your own, the name of the replicas' mesh axis if it is not the
            first.

    Raises:
        TypeError: If `optimizer` lacks `init` or `update`.
        ValueError: If `reduction` is neither of its two values.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> import optax
        >>> import oarlock as ol
        >>> mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "replica")
        >>> optimizer = ol.parallel.CrossReplicaOptimizer(optax.sgd(0.5))
        >>> def update(gradient):
        ...     return optimizer.update(gradient, optimizer.init(gradient))[0]
        >>> ol.parallel.shard(update, mesh)(np.float32([1, 3])).tolist()
        [-1.0, -1.0]
    """

    optimizer: "optax.GradientTransformation"
    reduction: Literal["mean", "sum"] = "mean"
    groups: Groups | None = None
    _: KW_ONLY
    axis: str | None = None

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ("mean", "sum"))
        check_optimizer(self.optimizer)

    def init(self, params: PyTree) -> PyTree:
        """Returns the wrapped optimizer's first state.

        Args:
            params: The parameters to optimize.
        """
        return self.optimizer.init(params)

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        """Combines the replicas' gradients, and passes them to the wrapped optimizer.

        Args:
            grads: This replica's gradients.
            state: The wrapped optimizer's state.
            params: The parameters, for an optimizer that needs them.
            **extra: Further arguments for the wrapped optimizer.

        Returns:
            The updates to add to the parameters, and the new state.

        Raises:
            ValueError: If `groups` or `axis` does not fit the current mesh.
        """
        grads = cross_replica_sum(grads, self.groups, axis=self.axis)
        if self.reduction == "mean":
            _, num_replicas = _replica_axis(self.axis)
            group_size = num_replicas if self.groups is None else len(self.groups[0])
            grads = jax.tree.map(lambda total: total / group_size, grads)
        return self.optimizer.update(grads, state, params, **extra)


def _replica_axis(axis: str | None) -> tuple[str | None, int]:
    """Returns the name and the size of the replicas' axis, or (None, 1) outside any shard_map."""
    mesh = jax.sharding.get_abstract_mesh()
    if axis is not None:
        check_choice("axis", axis, mesh.manual_axes)
        return axis, mesh.shape[axis]
    if mesh.manual_axes:
        first = mesh.manual_axes[0]
        return first, mesh.shape[first]
    return None, 1


def _checked_groups(groups: Groups, num_replicas: int) -> list[list[int]]:
    lists = [list(group) for group in groups]
    members = sorted(replica for group in lists for replica in group)
    sizes = {len(group) for group in lists}
    if members != list(range(num_replicas)) or len(sizes) != 1:
        raise ValueError(
            f"groups must be of one size and hold each of the {num_replicas} replicas, "
            f"numbered from 0, once; got {lists}."
        )
    return lists
