"""The registry of ready ranking models.

To add one, write an `Interaction` and list it in `FAMILIES`. The setting `model`, the command's
help and the planner follow from that. This module imports nothing heavy, so that help is quick.
"""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from oarlock.models.ranking._interactions import Interaction


@dataclass(frozen=True)
class ModelFamily:
    """What sets one kind of model apart. They all share the features and the linear part.

    Attributes:
        title: Its name in sentences.
        interaction: The class that combines the features' vectors, as "module:name". It is None
            for a model without vectors.
        has_only_pairs: Whether dot products are its only way to learn a pair of features that tell
            nothing alone. It then needs every vector to be free to grow, however weak its feature.
    """

    title: str
    interaction: str | None
    has_only_pairs: bool = False

    def interaction_class(self) -> "type[Interaction] | None":
        return None if self.interaction is None else pkgutil.resolve_name(self.interaction)


_MODULE = "oarlock.models.ranking._interactions"

#: The keys are the values of the setting `model`.
FAMILIES = {
    "linear": ModelFamily("Linear", None),
    "fm": ModelFamily("FM", f"{_MODULE}:Fm", has_only_pairs=True),
    "deepfm": ModelFamily("DeepFM", f"{_MODULE}:DeepFm"),
    "dlrm": ModelFamily("DLRM", f"{_MODULE}:Dlrm"),
    "dcnv2": ModelFamily("DCNv2", f"{_MODULE}:DcnV2"),
}

# Pydantic gets a type that follows from the registry, which a type checker cannot evaluate.
if TYPE_CHECKING:
    FamilyName: TypeAlias = str
else:
    FamilyName = Literal[tuple(FAMILIES)]


def list_families() -> str:
    """Returns the names as a phrase, such as "linear, fm or dlrm"."""
    *others, last = FAMILIES
    return f"{', '.join(others)} or {last}"
