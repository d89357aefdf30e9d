"""Names the features in a nested structure, and matches ids, vectors and gradients to it."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax

from oarlock._base.checks import suggest
from oarlock._base.types import PyTree
from oarlock.embedding._specs import Feature


class FeatureTree:
    """A pytree of features, as a tree of such nodes.

    A nested feature's name is its path, joined with "/", and a lone feature has its table's name.
    Unlike `jax.tree`, this lets a value leave out keys of a dict, and says which feature is at
    fault when a value has the wrong structure.

    Args:
        node: A `Feature`, or a container of them.
        name: The path of `node` in the whole tree.

    Attributes:
        features: By name, every feature at or below this node.
    """

    def __init__(self, node: PyTree, name: str = "") -> None:
        self._name = name
        #: None for a single feature.
        self._children: dict[Hashable, FeatureTree] | None = None
        #: How to rebuild a container that is not a mapping. jaxlib does not publish this type.
        self._treedef: Any = None
        self.features: dict[str, Feature] = {}
        if isinstance(node, Feature):
            self._name = name or node.table.name
            self.features[self._name] = node
            return
        if isinstance(node, Mapping):
            parts = dict(node)
        else:
            parts, self._treedef = _flatten_one_level(node)
            if jax.tree_util.treedef_is_leaf(self._treedef) and self._treedef.num_leaves:
                what = f"Feature {name!r}" if name else "features"
                raise TypeError(
                    f"{what} must be an oarlock.Feature or a container of them, "
                    f"got {type(node).__name__}."
                )
        prefix = f"{name}/" if name else ""
        self._children = {key: FeatureTree(part, f"{prefix}{key}") for key, part in parts.items()}
        for child in self._children.values():
            repeated = self.features.keys() & child.features.keys()
            if repeated:
                raise ValueError(f"Two features have the name {repeated.pop()!r}; rename one.")
            self.features |= child.features

    def flatten(self, what: str, value: PyTree) -> dict[str, PyTree]:
        """Returns the parts of `value` by feature name.

        A feature whose key is left out is not in the result. None stands for every feature below.

        Args:
            what: What errors call the value, such as "The ids".
            value: A structure like that of the features.

        Raises:
            TypeError: If a container is not of the kind that the features have there.
            ValueError: If a dict has a key that the features lack.
        """
        if value is None:
            return dict.fromkeys(self.features)
        if self._children is None:
            return {self._name: value}
        where = f"{what} under {self._name!r}" if self._name else what
        parts = self._parts_of(value)
        if parts is None:
            expected = "a dict" if self._treedef is None else "a container like the features'"
            raise TypeError(
                f"{where} must be {expected} with the entries {list(self._children)}, "
                f"got {type(value).__name__}."
            )
        by_name: dict[str, PyTree] = {}
        for key, part in parts.items():
            if key not in self._children:
                hint = suggest(key, [str(known) for known in self._children])
                raise ValueError(f"{where} have an entry {key!r}, which is no feature. {hint}")
            by_name |= self._children[key].flatten(what, part)
        return by_name

    def unflatten(self, by_name: Mapping[str, PyTree]) -> PyTree:
        """The reverse of `flatten`. An absent feature is left out of a dict, and is else None."""
        if self._children is None:
            return by_name.get(self._name)
        parts = {key: child.unflatten(by_name) for key, child in self._children.items()}
        if self._treedef is not None:
            return self._treedef.unflatten(parts.values())
        return {key: part for key, part in parts.items() if jax.tree.leaves(part)}

    def _parts_of(self, value: PyTree) -> Mapping[Hashable, PyTree] | None:
        """Returns a container's items by key, or None if it is not of this node's kind."""
        assert self._children is not None
        if self._treedef is None:
            return value if isinstance(value, Mapping) else None
        if isinstance(value, Mapping):
            return None
        parts, _ = _flatten_one_level(value)
        return parts if parts.keys() == self._children.keys() else None


def _flatten_one_level(node: PyTree) -> tuple[dict[Hashable, PyTree], Any]:
    """Returns a container's items by their key or position as text, and its treedef."""
    parts, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda part: part is not node)
    return {jax.tree_util.keystr(path, simple=True): part for path, part in parts}, treedef
