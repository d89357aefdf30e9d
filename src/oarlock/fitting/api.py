"""`oarlock.fit` and `oarlock.load`, and the model that both give."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock import serving
from oarlock._base import remote
from oarlock._base.types import JsonObject
from oarlock.data.broadcasting import is_column
from oarlock.data.cells import Cells, Chunk, Floats
from oarlock.data.in_memory import is_stream
from oarlock.data.sources import Data
from oarlock.fitting import _explanation
from oarlock.fitting.config import Config
from oarlock.fitting.recommending import RecommenderFolder, Settings, is_wanted, train_recommender
from oarlock.fitting.run import train_run
from oarlock.fitting.run_folder import RunFolder
from oarlock.models.activations import softmax
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.retrieval.model import Recommender
from oarlock.serving import scoring
from oarlock.storage.exports import DESCRIPTION


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model(ReadyModel):
    """The model that `fit` and `load` return. Wherever it takes rows, it also takes files' names.

    It has the methods `predict`, `probabilities`, `explain`, `evaluate` and `export`. Its pickle
    holds an export, so later versions of Oarlock read it.

    Attributes:
        labels: The names of the columns that it predicts.
        classes: The classes in the label's own type, in the order of `probabilities`.
        validation: What `oarlock train --json` prints: the figures on the held-out rows, how those
            were picked, and any warnings. It is empty for an export and for an unfinished run.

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

    def explain(
        self, rows: Data, *, background: Data | None = None, label: str | None = None
    ) -> dict[str, NDArray[np.float64]]:
        """Gives each column's share of each prediction, as its Shapley value.

        The shares are exact for up to 8 columns, and are estimated from 32 orders of the columns
        beyond that. Either way they add up. A row costs about 32 predictions for each column and
        each row of the background.

        Args:
            rows: As for `predict`.
            background: Rows to compare with, such as 20 from the training data. Without them, the
                comparison is with a row in which every value is missing.
            label: Which predictions to explain, if the model has several labels.

        Returns:
            An array of shape [rows] under "(baseline)", which is the mean prediction for the
            background, and under the name of each column that the model reads. Together they add
            up to `predict(rows)`. With more than two classes they have the shape [rows, classes],
            and add up to `probabilities(rows)`.

        Raises:
            ValueError: If the background is empty, and as for `predict`.

        Example:
            >>> import oarlock as ol
            >>> rows = {"ad": ["shoes", "loans"] * 200, "clicked": [1, 0, 1, 0, 0, 0, 1, 1] * 50}
            >>> model = ol.fit(rows, "clicked", model="linear")
            >>> shares = model.explain({"ad": ["shoes", "loans"]})
            >>> list(shares)
            ['(baseline)', 'ad']
            >>> (shares["ad"] > 0).tolist()
            [True, False]
        """
        if background is None:
            background = dict.fromkeys(self.schema.request_columns, Cells.from_list([None]))
        if label not in self.labels and (label is not None or len(self.labels) > 1):
            raise ValueError(f"label must be one of {self.labels}, got {label!r}.")
        number = 0 if label is None else self.labels.index(label)

        def predict(chunk: Chunk) -> Floats:
            head, outputs = self.outputs_by_head(chunk)[number]
            return softmax(outputs) if len(head.class_values) > 2 else head.predict(outputs)

        return _explanation.explain(predict, self._read(rows), list(self._read(background)))

    def __reduce__(self) -> tuple[object, ...]:
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            self.export(folder)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return _unpickle, (files, self.validation)

    def _outputs_for(self, rows: Data) -> Floats:
        if _names_files(rows):
            return scoring.compute_outputs(self, rows)
        return super()._outputs_for(rows)

    def _read(self, rows: Data) -> Iterable[Chunk]:
        if _names_files(rows) or is_stream(rows):
            return scoring.read(self, rows)
        return [self._as_chunk(rows)]


#: A `Model`, or a `Recommender` for a log of events. The data or the folder decides which.
AnyModel: TypeAlias = Any


def _as_model(model: ReadyModel, validation: JsonObject) -> Model:
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    return Model(**fields, validation=validation)


def _names_files(rows: Data) -> bool:
    names = rows if isinstance(rows, list | tuple) and rows else [rows]
    return all(isinstance(name, str | os.PathLike) for name in names)


def _side_tables(join: Data | Sequence[Data]) -> Sequence[Data]:
    """Tells a list of tables from one table, which may itself be a list of rows."""
    if not isinstance(join, list | tuple):
        return [join]
    are_rows = [isinstance(x, Mapping) and not all(map(is_column, x.values())) for x in join]
    return [join] if any(are_rows) else join


def _unpickle(files: Mapping[str, bytes], validation: JsonObject) -> Model:
    """Users' pickles name this function, so its name and its module cannot change."""
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        for name, contents in files.items():
            Path(folder, name).write_bytes(contents)
        return dataclasses.replace(load(folder), validation=validation)


def load(path: str | os.PathLike[str]) -> AnyModel:
    """Opens a run or an export as the object that `fit` returns. Nothing is unpickled.

    Args:
        path: The folder that `oarlock train`, `fit(out=)` or an export has written, on a disk or in
            s3:// or gs://.

    Returns:
        The kept model.

    Raises:
        ValueError: If the folder is neither, is damaged, or has the export of a `Trainer`, which
            `oarlock.serving.load` opens.

    Example:
        >>> import oarlock as ol
        >>> rows = {"ad": ["shoes", "loans"] * 200, "clicked": [1, 0, 1, 0, 0, 0, 1, 1] * 50}
        >>> _ = ol.fit(rows, "clicked", model="linear", out="run")
        >>> ol.load("run").predict({"ad": ["shoes", "loans"]}).round().tolist()
        [1.0, 0.0]
    """
    if DESCRIPTION in remote.names(path):
        model = serving.load(path)
        if isinstance(model, Recommender):
            return model
        if not isinstance(model, ReadyModel):
            raise ValueError(f"{path} has a model of your own. Use oarlock.serving.load in Python.")
        return _as_model(model, {})
    if RecommenderFolder(path).has_run():
        return RecommenderFolder(path).recommender()
    run = RunFolder(path)
    if not run.has_config():
        raise ValueError(
            f"{path} is neither a run nor an export. Give the --out of `oarlock train` or of "
            "`oarlock export`."
        )
    return _as_model(run.model(), run.outcome().result if run.is_finished() else {})


def fit(
    data: Data,
    label: str | Sequence[str] | None = None,
    *,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    join: Data | Sequence[Data] = (),
    validation: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    **settings: object,
) -> AnyModel:
    """Trains a model that predicts one column, or several, from the others; or a recommender.

    The task, the use of each column and the size of the model are worked out from the data. A
    single process trains on one device, and a job of several processes on all of theirs.

    Args:
        data: A pandas, Polars or Arrow table, a dict of columns, anything with Arrow's C stream,
            or the names of files, folders or patterns.
        label: The column to predict, or a list of them. It may also come from `config`, or from
            `init_from`.
        user: For a recommender, which has no label, the column of who has had an item.
        item: Its column of the items.
        time: Its column of when, if the events have an order. See docs/guides/recommending.md.
        join: A side table, such as one of users, or a list of them, in any of the same forms. Each
            is joined on the one column that it shares with `data`, and is stored with the model.
        validation: Rows to validate on, in any of the same forms. Without them, the latest rows of
            dated data are held out, and otherwise a random share.
        out: A run folder to keep. If it holds a run of the same call, that run resumes.
        config: A TOML file of settings.
        ignore: Columns to leave out.
        **settings: Any of the config file's keys, such as `model="dcnv2"` or `weight="cost"`. They
            override the file's. docs/guides/models.md lists them.

    Returns:
        The kept `Model`, or a `Recommender`.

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
    asked: Config | Settings
    if is_wanted(user, item, time, settings.get("init_from")):
        others = {"label": label, "validation": validation, "config": config, "ignore": ignore}
        asked = Settings.of(user=user, item=item, time=time, **others, **settings)
    else:
        asked = Config.of(config, ignore, validation is not None, label=label, **settings)
    has_several_processes = jax.process_count() > 1
    if out is None and has_several_processes:
        raise ValueError("With several processes, give `out` a folder that all of them reach.")
    devices = jax.devices() if has_several_processes else jax.devices()[:1]
    with contextlib.ExitStack() as stack:
        folder = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-"))
        mesh = jax.sharding.Mesh(devices, "devices")
        tables = _side_tables(join)
        if isinstance(asked, Settings):
            return train_recommender(data, folder, asked, mesh, tables)
        result = train_run(data, validation, folder, asked, mesh, may_resume=bool(out), join=tables)
        return _as_model(RunFolder(folder).model(), result)
