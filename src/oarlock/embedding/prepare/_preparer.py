"""Chooses the code that prepares a batch."""

from collections.abc import Mapping, Sequence

from oarlock._base.keys import Kind, check_same_kind
from oarlock._base.types import HostArray, Json
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Feature
from oarlock.embedding.prepare._batch import Packer, describe_batch, place_joined, prepare_batch
from oarlock.embedding.prepare._features import (
    FeatureIds,
    GivenIds,
    check_feature_ids,
    with_real_rows,
)
from oarlock.embedding.prepare._ids import Ids
from oarlock.embedding.prepare._native import NativePacker
from oarlock.embedding.prepare._traced import has_tracer, prepare_traced


class Preparer:
    """Turns the ids that a user gives into `Ids`. Several threads may use it at once.

    Args:
        features: By name, in the order in which they are checked and packed.
        packers: One for each stack.
        mesh: Where batches go, or None for the default device.
        layout: The digest by which the `Embedding` will recognise the results.
    """

    def __init__(
        self,
        features: Mapping[str, Feature],
        packers: Sequence[Packer],
        mesh: TableMesh | None,
        layout: str,
    ) -> None:
        self._features = features
        self._packers = packers
        self._mesh = mesh
        self._layout = layout
        self._keyed = [name for name, feature in features.items() if feature.table.keys]
        self._kinds: dict[str, Kind] = {}
        self._native = None
        if mesh is None or mesh.num_devices == 1:
            self._native = NativePacker(features, [packer.stack for packer in packers])

    def prepare(self, given: Mapping[str, GivenIds], is_real: HostArray | None = None) -> Ids:
        """Prepares the ids of one or more features, which come in the order of `features`.

        `is_real` marks the first rows of a batch whose other rows only pad it.
        """
        keyed = [name for name in self._keyed if name in given]
        if any(map(has_tracer, given.values())):
            if keyed:
                raise TypeError(
                    f"Feature {keyed[0]!r} has keys, which jit would cut to 32 bits. Call prepare "
                    "on the host, and pass its result to the jitted function."
                )
            return prepare_traced(self._packers, self._mesh, self._features, given, self._layout)
        joined = None if self._native is None or keyed else self._native.pack(given)
        if joined is not None:
            return place_joined(joined, self._mesh, self._layout)
        return self.pack(self.check(given, is_real))

    # These are the steps of `prepare` on the host, for a caller that exchanges the messages itself.

    def check(self, given: Mapping[str, GivenIds], is_real: HostArray | None) -> list[FeatureIds]:
        checked = [check_feature_ids(name, self._features[name], given[name]) for name in given]
        for ids in checked:
            self.note_kind(f"Feature {ids.name!r}", ids.feature.table.name, ids.kind)
        has_keys = any(name in given for name in self._keyed)
        if has_keys and is_real is not None and not is_real.all():
            checked = [with_real_rows(ids, int(is_real.sum()), len(is_real)) for ids in checked]
        return checked

    def describe(self, checked: list[FeatureIds]) -> Json:
        return describe_batch(self._packers, checked)

    def pack(self, checked: list[FeatureIds], described: Sequence[Json] = ()) -> Ids:
        return prepare_batch(self._packers, self._mesh, checked, self._layout, described)

    def note_kind(self, what: str, table: str, kind: Kind | None) -> None:
        """Remembers whether a table's keys are integers or text, and refuses the other."""
        if kind is not None:
            check_same_kind(what, table, self._kinds.setdefault(table, kind), kind)
