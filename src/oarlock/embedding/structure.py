"""For the Trainer's batches, whose ids are a pytree that mirrors an Embedding's features."""

from collections.abc import Mapping, Sequence

from oarlock._base.types import HostArray, Json, PyTree
from oarlock.embedding._embedding import Embedding
from oarlock.embedding.prepare import FeatureIds, Ids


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
    return embedding._stacks.feature_tree.flatten(what, tree)


def prepare_padded(embedding: Embedding, inputs: PyTree, is_real: HostArray) -> Ids:
    """Like `Embedding.prepare`, but the keys of the rows that pad a batch do not count as seen.

    `is_real` has a flag for each row, and the padding comes last.
    """
    return embedding._stacks.preparer.prepare(embedding._stacks.given_ids(inputs), is_real)


def check_padded(
    embedding: Embedding, inputs: PyTree, is_real: HostArray
) -> tuple[list[FeatureIds], Json]:
    """The first half of `prepare_padded`. Returns the ids, and a message for all processes."""
    checked = embedding._stacks.preparer.check(embedding._stacks.given_ids(inputs), is_real)
    return checked, embedding._stacks.preparer.describe(checked)


def prepare_checked(
    embedding: Embedding, checked: list[FeatureIds], messages: Sequence[Json]
) -> Ids:
    """The second half of `prepare_padded`, given every process's message. It sends none."""
    return embedding._stacks.preparer.pack(checked, messages)


def like_features(embedding: Embedding, values: Mapping[str, PyTree]) -> PyTree:
    """Puts values that are given by feature name into the structure of the features."""
    return embedding._stacks.feature_tree.unflatten(values)
