"""Converts between a pytree that mirrors an Embedding's features and a flat dict by name."""

from collections.abc import Mapping

from oarlock._base.types import PyTree
from oarlock.embedding._embedding import Embedding


def by_feature(embedding: Embedding, tree: PyTree, what: str) -> dict[str, PyTree]:
    """Returns the parts of `tree` by feature name. A feature whose key it lacks is left out.

    Args:
        embedding: Whose features the tree mirrors.
        tree: Ids, vectors or gradients.
        what: What errors call the tree, such as "The ids".

    Raises:
        TypeError: If a container is not of the kind that the features have there.
        ValueError: If a dict has a key that is no feature.
    """
    return embedding._feature_tree.flatten(what, tree)


def like_features(embedding: Embedding, values: Mapping[str, PyTree]) -> PyTree:
    """Puts values that are given by feature name into the structure of the features."""
    return embedding._feature_tree.unflatten(values)
