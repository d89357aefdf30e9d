"""Converts between a pytree that mirrors an Embedding's features and a flat dict by name."""

from collections.abc import Mapping
from typing import Any

from oarlock.embedding._embedding import Embedding


def by_feature(embedding: Embedding, tree: Any, what: str) -> dict[str, Any]:
    """The parts of `tree` by feature name. An error calls the tree `what`, as in "The ids"."""
    return embedding._nest.flatten(what, tree)


def like_features(embedding: Embedding, values: Mapping[str, Any]) -> Any:
    """The reverse of `by_feature`."""
    return embedding._nest.build(values)
