"""`oarlock.fit`: the training of `oarlock train`, from Python."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Sequence

import jax

from oarlock._base.types import JsonObject
from oarlock.data.cells import Floats
from oarlock.data.sources import Data
from oarlock.fitting.config import Config
from oarlock.fitting.run import train_run
from oarlock.fitting.run_folder import RunFolder
from oarlock.models.ranking.model import ReadyModel
from oarlock.serving import scoring


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model(ReadyModel):
    """The model that `fit` returns. Wherever it takes rows, it also takes the names of files.

    It has the methods `predict`, `probabilities`, `evaluate` and `export`.

    Attributes:
        classes: The classes in the label's own type, in the order of `probabilities`.
        validation: What `oarlock train --json` prints: the figures on the held-out rows, how those
            were picked, and any warnings.

    Example:
        >>> import oarlock as ol
        >>> pays = ["yes", "no", "yes", "no", "no", "no", "yes", "yes"] * 50
        >>> rows = {"plan": ["team", "free"] * 200, "pays": pays}
        >>> model = ol.fit(rows, "pays", model="linear")
        >>> model.classes
        ['no', 'yes']
        >>> model.probabilities({"plan": "free"}).round().tolist()
        [[1.0, 0.0]]
        >>> model.evaluate(rows)["accuracy"]
        0.75
    """

    validation: JsonObject

    def evaluate(
        self, data: Data, *, weight: str | None = None, group_by: str | None = None
    ) -> dict[str, float | None]:
        """Measures the model on labelled rows, beside a constant.

        Args:
            data: A table, a dict of columns, or the names of files, folders or patterns.
            weight: The column with each row's weight.
            group_by: For two classes, a column within whose groups to give the mean AUC too.

        Returns:
            What `oarlock evaluate --json` prints: `rows`, the task's metrics, and the constant's
            under the same names with "constant_" in front.

        Raises:
            ValueError: If a column is absent, if a label is missing or unknown, or if the rows
                have only one of two classes.
        """
        return scoring.evaluate(self, data, weight, group_by)

    def _outputs_for(self, rows: Data) -> Floats:
        names = rows if isinstance(rows, list | tuple) and rows else [rows]
        if all(isinstance(name, str | os.PathLike) for name in names):
            return scoring.compute_outputs(self, names)
        return super()._outputs_for(rows)


def fit(
    data: Data,
    label: str | None = None,
    *,
    validation: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    **settings: object,
) -> Model:
    """Trains a model that predicts one column from the others, as `oarlock train` does.

    The task, the use of each column and the size of the model are worked out from the data. A
    single process trains on one device, and a job of several processes on all of theirs.

    Args:
        data: A pandas, Polars or Arrow table, a dict of columns, anything with Arrow's C stream,
            or the names of files, folders or patterns.
        label: The column to predict. It may also come from `config`, or from `init_from`.
        validation: Rows to validate on, in any of the same forms. Without them, the latest rows of
            dated data are held out, and otherwise a random share.
        out: A run folder to keep. If it holds a run of the same call, that run resumes.
        config: A TOML file of settings.
        ignore: Columns to leave out.
        **settings: Any of the config file's keys, such as `model="dcnv2"` or `weight="cost"`. They
            override the file's. docs/models.md lists them.

    Returns:
        The kept model.

    Raises:
        ValueError: If a setting does not exist or is out of range, if the data cannot be read or
            learned from, if `out` holds something else, or if training diverges.

    Warns:
        UserWarning: If a column gives the label away, if the model is worse than a constant, and
            the like. `model.validation["warnings"]` has them too.

    Example:
        >>> import oarlock as ol
        >>> rows = {"ad": ["shoes", "loans"] * 200, "clicked": [1, 0, 1, 0, 0, 0, 1, 1] * 50}
        >>> model = ol.fit(rows, label="clicked", model="linear")
        >>> model.predict({"ad": ["shoes", "loans"]}).round().tolist()
        [1.0, 0.0]
    """
    asked = Config.of(config, ignore, validation is not None, label=label, **settings)
    has_several_processes = jax.process_count() > 1
    if out is None and has_several_processes:
        raise ValueError("With several processes, give `out` a folder that all of them reach.")
    devices = jax.devices() if has_several_processes else jax.devices()[:1]
    with contextlib.ExitStack() as stack:
        folder = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-"))
        mesh = jax.sharding.Mesh(devices, "devices")
        result = train_run(data, validation, folder, asked, mesh, may_resume=bool(out))
        kept = RunFolder(folder).model()
    return Model(kept.schema, kept.architecture, kept.tables, kept.network, validation=result)
