"""Makes the shares of a batch that several processes hold compile to the same program."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock._base.types import Json
from oarlock.embedding.prepare._features import FeatureIds


class _Share(NamedTuple):
    """What a process tells the others about its share of a batch. It travels as a JSON list."""

    #: By feature name, a phrase such as "bags of shape (64,)".
    descriptions: dict[str, str]
    #: For each stack, the entries that it needs on one device.
    sizes: list[int]
    #: These have an item for each feature.
    invalid_counts: list[int]
    truncated_counts: list[int]
    has_weights: list[bool]


def describe_share(features: list[FeatureIds], sizes: list[int]) -> Json:
    """Returns what the other processes must know of this one's share of a batch.

    Args:
        features: This process's share.
        sizes: For each stack, the entries that this share needs on one device.
    """
    return _Share(
        descriptions={ids.name: _describe(ids) for ids in features},
        sizes=sizes,
        invalid_counts=[ids.invalid_count for ids in features],
        truncated_counts=[ids.truncated_count for ids in features],
        has_weights=[ids.weights is not None for ids in features],
    )


def agree_on_shapes(
    features: list[FeatureIds], described: Sequence[Json]
) -> tuple[list[FeatureIds], list[int]]:
    """Gives this process's share of a batch the shapes that suit all processes.

    Args:
        features: This process's share.
        described: Every process's `describe_share`.

    Returns:
        The features, with weights wherever any process has some and with the counts of invalid and
        truncated ids over all processes; and for each stack the largest size that any needs.

    Raises:
        ValueError: In every process, if the shares differ in their features or in their shapes.
    """
    shares = [_Share(*fields) for fields in described]
    _check_alike(shares)
    agreed = []
    for index, ids in enumerate(features):
        weights = ids.weights
        if weights is None and any(share.has_weights[index] for share in shares):
            weights = np.ones(len(ids.values), np.float32)
        agreed.append(
            ids._replace(
                weights=weights,
                invalid_count=sum(share.invalid_counts[index] for share in shares),
                truncated_count=sum(share.truncated_counts[index] for share in shares),
            )
        )
    return agreed, np.max([share.sizes for share in shares], axis=0).tolist()


def _describe(ids: FeatureIds) -> str:
    form = "ids" if ids.lengths is None else "bags"
    return f"{form} of shape {ids.shape}"


def _check_alike(shares: list[_Share]) -> None:
    first = shares[0].descriptions
    for process, share in enumerate(shares):
        for name in sorted(first.keys() | share.descriptions.keys()):
            expected = first.get(name, "missing")
            found = share.descriptions.get(name, "missing")
            if found != expected:
                raise ValueError(
                    f"Feature {name!r} is {found} in process {process}, but {expected} in "
                    "process 0. Give every process a share of one shape, padding with empty bags "
                    "if need be."
                )
