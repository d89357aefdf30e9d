"""Opens an export of either kind."""

import os
from pathlib import Path

from oarlock.serving._custom import CustomModel
from oarlock.serving._format import Export
from oarlock.serving._ready import ReadyModel


def load(path: str | os.PathLike[str]) -> CustomModel | ReadyModel:
    """The model that `oarlock export` or `Trainer.export` wrote. Call its `predict(rows)`.

    Tables are memory-mapped, so only the rows in use are read. Nothing is unpickled.
    """
    export = Export(Path(path))
    with export.reading():
        return ReadyModel.of(export) if "model" in export.description else CustomModel(export)
