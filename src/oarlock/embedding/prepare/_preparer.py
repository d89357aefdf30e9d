"""Chooses the code that prepares a batch."""

from collections.abc import Mapping, Sequence

from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Feature
from oarlock.embedding.prepare._batch import Packer, place_joined, prepare_batch
from oarlock.embedding.prepare._features import GivenIds, check_feature_ids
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
        self._native = None
        if mesh is None or mesh.num_devices == 1:
            self._native = NativePacker(features, [packer.stack for packer in packers])

    def prepare(self, given: Mapping[str, GivenIds]) -> Ids:
        """Prepares the ids of one or more features, which come in the order of `features`."""
        if any(map(has_tracer, given.values())):
            return prepare_traced(self._packers, self._mesh, self._features, given, self._layout)
        joined = None if self._native is None else self._native.pack(given)
        if joined is not None:
            return place_joined(joined, self._mesh, self._layout)
        checked = [check_feature_ids(name, self._features[name], given[name]) for name in given]
        return prepare_batch(self._packers, self._mesh, checked, self._layout)
