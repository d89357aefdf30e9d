"""Opens an export, whichever kind of model it holds."""

import os
from collections.abc import Callable

from oarlock._base.remote import fetched
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.retrieval.model import KIND, Recommender
from oarlock.models.schema import refuse_version_1
from oarlock.serving._custom import CustomModel
from oarlock.serving._predictor import Predictor
from oarlock.storage.exports import Export

#: The registry of predictors, each under a key that only its kind of export has in its description.
_PREDICTORS: dict[str, Callable[[Export], Predictor]] = {
    "model": ReadyModel.from_export,
    KIND: Recommender.from_export,
    "features": CustomModel,
}


def load(path: str | os.PathLike[str], *, check_whole: bool = False) -> Predictor:
    """Opens a model that `oarlock export`, `model.export` or `Trainer.export` has written.

    Tables are memory-mapped, so only the rows in use are read. Nothing is unpickled.

    Args:
        path: The export's folder, on a disk or in s3:// or gs://.
        check_whole: Whether to read all of it against its checksums now. Otherwise damage in a
            large table shows when its rows are first used.

    Returns:
        A model with the method `predict(rows)`, or a recommender with `recommend(users)`.

    Raises:
        ValueError: If the folder is no export, is damaged, or has a format that this version of
            Oarlock does not read.

    Example:
        >>> import oarlock as ol
        >>> rows = {"ad": ["shoes", "loans"] * 200, "clicked": [1, 0, 1, 0, 0, 0, 1, 1] * 50}
        >>> ol.fit(rows, "clicked", model="linear").export("model")
        >>> model = ol.serving.load("model")
        >>> model.predict([{"ad": "shoes"}, {"ad": "loans"}]).round().tolist()
        [1.0, 0.0]
    """
    # A copy from an object store is removed at once, and lives on for as long as it is mapped.
    with fetched(path) as folder:
        export = Export(folder, path)
        if "schema" in export.description:
            refuse_version_1(path, export.description["format_version"])
        with export.reading():
            if check_whole:
                export.check_whole()
            for key, build in _PREDICTORS.items():
                if key in export.description:
                    return build(export)
            raise ValueError("its description has no model")
