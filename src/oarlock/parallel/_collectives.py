"""Sums over replicas."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import jax
from jax import lax

from oarlock._base.checks import check_choice, check_optimizer

Groups = Sequence[Sequence[int]]


def cross_replica_sum(tree: Any, groups: Groups | None = None, *, axis: str | None = None) -> Any:
    """Add each leaf up over all replicas, or over each replica's group.

    Its gradient is the same sum. Outside `shard` and `replicate` there is one replica. In a
    `jax.shard_map` of your own, `axis` names the replicas' axis if it is not the first.
    """
    axis, replicas = _replica_axis(axis)
    if groups is not None:
        groups = [list(group) for group in groups]
        covers = sorted(replica for group in groups for replica in group) == list(range(replicas))
        if not covers or len({len(group) for group in groups}) != 1:
            raise ValueError(
                f"groups must be of one size and hold each of the {replicas} replicas, "
                f"numbered from 0, once; got {groups}."
            )
    return tree if axis is None else lax.psum(tree, axis, axis_index_groups=groups)


@dataclass(frozen=True)
class CrossReplicaOptimizer:
    """Gives `optimizer` the mean, or the sum, of the gradients of the replicas in each group."""

    optimizer: Any
    reduction: Literal["mean", "sum"] = "mean"
    groups: Groups | None = None
    _: KW_ONLY
    axis: str | None = None

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ("mean", "sum"))
        check_optimizer(self.optimizer)

    def init(self, params: Any) -> Any:
        return self.optimizer.init(params)

    def update(self, grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        grads = cross_replica_sum(grads, self.groups, axis=self.axis)
        if self.reduction == "mean":
            count = _replica_axis(self.axis)[1] if self.groups is None else len(self.groups[0])
            grads = jax.tree.map(lambda g: g / count, grads)
        return self.optimizer.update(grads, state, params, **extra)


def _replica_axis(axis: str | None) -> tuple[str | None, int]:
    mesh = jax.sharding.get_abstract_mesh()
    if axis is not None:
        check_choice("axis", axis, mesh.manual_axes)
    elif mesh.manual_axes:
        axis = mesh.manual_axes[0]
    return axis, 1 if axis is None else mesh.shape[axis]
