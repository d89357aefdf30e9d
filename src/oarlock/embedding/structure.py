"""For the Trainer's batches, whose ids are a pytree that mirrors an Embedding's features."""

from collections.abc import Mapping

from oarlock._base.types import HostArray, PyTree
from oarlock.embedding._embedding import Embedding
from oarlock.embedding.prepare import Ids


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


def prepare_padded(embedding: Embedding, inputs: PyTree, is_real: HostArray) -> Ids:
    """Like `Embedding.prepare`, but the keys of the rows that pad a batch do not count as seen.

    `is_real` has a flag for each row, and the padding comes last.
    """
    return embedding._prepare(inputs, is_real)


def like_features(embedding: Embedding, values: Mapping[str, PyTree]) -> PyTree:
    """Puts values that are given by feature name into the structure of the features."""
    return embedding._feature_tree.unflatten(values)
