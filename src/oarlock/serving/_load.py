"""Opens an export of either kind."""

import os

from oarlock._base.remote import fetched
from oarlock.models.ranking._ready import ReadyModel
from oarlock.serving._custom import CustomModel
from oarlock.storage.exports import Export


def load(path: str | os.PathLike[str]) -> CustomModel | ReadyModel:
    """The model that `oarlock export` or `Trainer.export` wrote. Call its `predict(rows)`.

    Tables are memory-mapped, so only the rows in use are read. Nothing is unpickled.
    """
    # A store's copy is removed at once, and lives on for as long as it is mapped.
    with fetched(path) as folder, (export := Export(folder, path)).reading():
        return ReadyModel.of(export) if "model" in export.description else CustomModel(export)
