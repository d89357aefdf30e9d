"""The folder of a recommender's run. docs/guides/recommending.md lists its files."""

import dataclasses
import hashlib
import io
import json
import zipfile
from typing import NamedTuple

import numpy as np
import pydantic

from oarlock import serving
from oarlock._base import remote
from oarlock._base.checks import check_format_version, difference
from oarlock._base.sealed import sealed, unsealed
from oarlock._base.types import JsonObject
from oarlock.data.cells import Floats
from oarlock.fitting.recommending._log import Log
from oarlock.fitting.recommending._settings import Settings
from oarlock.fitting.recommending._side_columns import SideColumns
from oarlock.fitting.run_folder import FINAL, RunFolder, is_same_data
from oarlock.models.retrieval.model import Recommender
from oarlock.models.retrieval.network import Network
from oarlock.storage.exports import DESCRIPTION

_FORMAT_VERSION = 1
_INPUTS = "recommender.json"
_TIMES = "times.npz"
_SIDE_COLUMNS = "side_columns.json"
_MODEL = "model"


class Parent(NamedTuple):
    """What a retrain takes over from a finished run."""

    settings: Settings
    network: Network
    log: Log
    #: By "user" or "item".
    side: dict[str, SideColumns]
    #: The folder whose latest checkpoint has the weights.
    weights: str


class RecommenderFolder(RunFolder):
    """A trainer's folder, which ends with an export of the model in it."""

    def has_run(self) -> bool:
        return _INPUTS in self.names()

    def is_finished(self) -> bool:
        return DESCRIPTION in remote.names(self._model_path)

    def begin(self, inputs: JsonObject) -> None:
        """Starts a new run, or else checks that the folder's has these settings and files."""
        if not self.has_run():
            self.check_unused()
            self.write(_INPUTS, sealed({"format_version": _FORMAT_VERSION} | inputs))
            return
        saved = self.inputs()
        problem = difference(saved["asked"], inputs["asked"])
        for role in "training", "side":
            before, now = saved[role], inputs[role]
            if len(before) != len(now) or not all(map(is_same_data, before, now)):
                problem = problem or f"other {role} files"
        if saved["parent"] != inputs["parent"]:
            problem = problem or "another model in its --init-from"
        if problem is not None:
            raise ValueError(
                f"{self.location} was trained with {problem}. Choose another --out. To update its "
                f"model with new events, also add --init-from {self.location}."
            )

    def inputs(self) -> JsonObject:
        inputs = self._parse(_INPUTS, lambda data: unsealed(json.loads(data), True))
        check_format_version(self.location, inputs["format_version"], _FORMAT_VERSION)
        return inputs

    def keep(self, model: Recommender, log: Log, side: dict[str, SideColumns]) -> None:
        """Writes what a retrain needs, and then the model, which finishes the run."""
        times = io.BytesIO()
        np.savez(times, times=log.times)
        self.write(_TIMES, times.getvalue())
        self.write(
            _SIDE_COLUMNS,
            sealed({"side": {role: dataclasses.asdict(x) for role, x in side.items()}}),
        )
        model.export(self._model_path)

    def recommender(self) -> Recommender:
        """Returns the model of a finished run."""
        if not self.is_finished():
            raise ValueError(f"{self.location} has not finished. Run its command again to resume.")
        model = serving.load(self._model_path)
        if not isinstance(model, Recommender):
            raise self._damaged(f"its folder {_MODEL} has another kind of model")
        return model

    def as_parent(self) -> Parent:
        if not self.has_run():
            raise ValueError(f"{self.location} is no run of a recommender, as --init-from needs.")
        model = self.recommender()
        times = self._parse(_TIMES, _read_times)
        adapter = pydantic.TypeAdapter(dict[str, SideColumns])
        side = self._parse(
            _SIDE_COLUMNS,
            lambda data: adapter.validate_python(unsealed(json.loads(data), True)["side"]),
        )
        log = Log(model.users, model.items, model.histories, times, np.zeros(len(times), bool))
        settings = Settings(**self.inputs()["asked"])
        return Parent(settings, model.network, log, side, self.subfolder(FINAL).location)

    def model_digest(self) -> str:
        """Tells the finished model from any other. Its description has the weights' checksums."""
        return hashlib.sha256(remote.read(remote.join(self._model_path, DESCRIPTION))).hexdigest()

    @property
    def _model_path(self) -> remote.Location:
        return remote.join(self.location, _MODEL)


def _read_times(data: bytes) -> Floats:
    try:
        with np.load(io.BytesIO(data)) as arrays:
            return arrays["times"]
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(error) from None
