"""Names the features in a nested structure, and matches inputs and outputs to it."""

from collections.abc import Mapping
from typing import Any

import jax

from oarlock._base.checks import suggest
from oarlock.embedding._specs import Feature


class Nest:
    """A pytree of features. A nested feature's name is its path, joined with "/"."""

    def __init__(self, node: Any, name: str = "") -> None:
        self.name = name
        self.children: dict[Any, Nest] | None = None
        self.features: dict[str, Feature] = {}
        self._tree: Any = None
        if isinstance(node, Feature):
            self.features[name or node.table.name] = node
            self.name = name or node.table.name
            return
        if isinstance(node, Mapping):
            parts = dict(node)
        else:
            parts, self._tree = _one_level(node)
            if jax.tree_util.treedef_is_leaf(self._tree) and self._tree.num_leaves:
                raise TypeError(
                    f"{f'Feature {name!r}' if name else 'features'} must be an oarlock.Feature or "
                    f"a container of them, got {type(node).__name__}."
                )
        prefix = f"{name}/" if name else ""
        self.children = {key: Nest(part, f"{prefix}{key}") for key, part in parts.items()}
        for child in self.children.values():
            if repeated := self.features.keys() & child.features.keys():
                raise ValueError(f"Two features have the name {repeated.pop()!r}; rename one.")
            self.features |= child.features

    def flatten(self, what: str, value: Any) -> dict[str, Any]:
        """By feature name, the parts of `value`. A key that is left out stays out."""
        if value is None:
            return dict.fromkeys(self.features)
        if self.children is None:
            return {self.name: value}
        where = f"{what} under {self.name!r}" if self.name else what
        if (self._tree is None) != isinstance(value, Mapping):
            parts = None
        else:
            parts = value if self._tree is None else _one_level(value)[0]
        if parts is None or (self._tree is not None and parts.keys() != self.children.keys()):
            form = "a dict" if self._tree is None else "a container like the features'"
            raise TypeError(
                f"{where} must be {form} with the entries {list(self.children)}, "
                f"got {type(value).__name__}."
            )
        flat: dict[str, Any] = {}
        for key, part in parts.items():
            if key not in self.children:
                hint = suggest(key, [str(known) for known in self.children])
                raise ValueError(f"{where} have an entry {key!r}, which is no feature. {hint}")
            flat |= self.children[key].flatten(what, part)
        return flat

    def build(self, values: Mapping[str, Any]) -> Any:
        """The structure with `values` in place. Absent features leave dicts, and are else None."""
        if self.children is None:
            return values.get(self.name)
        parts = {key: child.build(values) for key, child in self.children.items()}
        if self._tree is not None:
            return self._tree.unflatten(parts.values())
        return {key: part for key, part in parts.items() if jax.tree.leaves(part)}


def _one_level(node: Any) -> tuple[dict[str, Any], Any]:
    parts, tree = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {jax.tree_util.keystr(path, simple=True): part for path, part in parts}, tree
