"""Names a model's categorical features. Checkpoints store their tables under these names."""

import itertools
from collections.abc import Iterable

from oarlock.models.schema._categorical import CategoricalFeature
from oarlock.models.schema._declared import DeclaredFeature


def name_of_feature(feature: CategoricalFeature | DeclaredFeature) -> str:
    # A checkpoint separates the parts of an array's name with slashes.
    name = "+".join(feature.columns).replace("/", "_")
    if isinstance(feature, DeclaredFeature):
        return name
    if feature.of_sets:
        return f"{name}.set"
    return f"{name}.{feature.part}" if feature.part else name


def distinct_names(names: Iterable[str], reserved: Iterable[str]) -> list[str]:
    """Adds a number to each name that is reserved or has come before."""
    taken = set(reserved)
    result = []
    for name in names:
        candidates = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        result.append(next(x for x in candidates if x not in taken))
        taken.add(result[-1])
    return result
