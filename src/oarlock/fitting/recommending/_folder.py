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
from oarlock._base.bags import filtered
from oarlock._base.checks import check_format_version, difference
from oarlock._base.options import option
from oarlock._base.sealed import sealed, unsealed
from oarlock._base.types import JsonObject
from oarlock.data.cells import Floats, Mask
from oarlock.fitting.recommending._log import Log
from oarlock.fitting.recommending._retraining import Usual
from oarlock.fitting.recommending._settings import Settings
from oarlock.fitting.recommending._side_columns import SideColumns
from oarlock.fitting.run_folder import (
    FINAL,
    PREVIOUS,
    RECOMMENDER,
    Outcome,
    RunFolder,
    is_same_data,
)
from oarlock.models.retrieval.model import Recommender
from oarlock.storage.exports import DESCRIPTION

_FORMAT_VERSION = 1
_EVENTS = "events.npz"
_RETRAINING = "retraining.json"
_MODEL = "model"


@dataclasses.dataclass(frozen=True)
class Inheritance:
    """What a run leaves to a retrain, besides its events and its weights."""

    #: By "user" or "item".
    side: dict[str, SideColumns]
    usual: Usual


class Parent(NamedTuple):
    """What a retrain takes over from a finished run."""

    settings: Settings
    model: Recommender
    log: Log
    inheritance: Inheritance
    #: The folder whose latest checkpoint has the weights.
    weights: RunFolder


class RecommenderFolder(RunFolder):
    """A trainer's folder, which ends with an export of the model in it."""

    def has_run(self) -> bool:
        return RECOMMENDER in self.names()

    def is_finished(self) -> bool:
        return DESCRIPTION in remote.names(self._model_path)

    def begin(self, inputs: JsonObject) -> None:
        """Starts a new run, or else checks that the folder's has these settings and files."""
        if not self.has_run():
            self.check_unused()
            self.write(RECOMMENDER, sealed({"format_version": _FORMAT_VERSION} | inputs))
            return
        saved = self.inputs()
        problem = difference(saved["asked"], inputs["asked"])
        for role in "training", "side":
            before, now = saved[role], inputs[role]
            if len(before) != len(now) or not all(map(is_same_data, before, now)):
                problem = problem or f"other {role} files"
        if saved["parent"] != inputs["parent"]:
            problem = problem or "another model to start from"
        if problem is not None:
            raise ValueError(
                f"{self.location} was trained with {problem}. Choose another folder. To update "
                f"its model with new events, also add {option('init_from', str(self.location))}."
            )

    def inputs(self) -> JsonObject:
        inputs = self._parse(RECOMMENDER, lambda data: unsealed(json.loads(data), True))
        check_format_version(self.location, inputs["format_version"], _FORMAT_VERSION)
        return inputs

    def keep(
        self, model: Recommender, log: Log, inheritance: Inheritance, weights: RunFolder | None
    ) -> None:
        """Writes what a retrain and the report need, and then the model, which finishes the run.

        Args:
            model: The model that the run stands for.
            log: Its events.
            inheritance: For a retrain.
            weights: The parent's weights if those are kept, and None if the run's own are.
        """
        is_unlearned = np.zeros_like(log.is_unlearned)
        if weights is not None:
            is_unlearned = log.is_unlearned
            step = weights.checkpoints.steps()[-1]
            copy = self.subfolder(PREVIOUS).checkpoints.at(step)
            remote.copy_folder(weights.checkpoints.at(step), copy)
        events = io.BytesIO()
        np.savez(events, times=log.times, is_unlearned=is_unlearned)
        self.write(_EVENTS, events.getvalue())
        self.write(_RETRAINING, sealed(dataclasses.asdict(inheritance)))
        self.finish(Outcome(FINAL if weights is None else PREVIOUS, model.validation))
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
            raise ValueError(
                f"{self.location} is not the run folder of a recommender, so a recommender cannot "
                "be retrained from it. An export does not have all that a retrain needs."
            )
        model = self.recommender()
        times, is_unlearned = self._parse(_EVENTS, _read_events)
        adapter = pydantic.TypeAdapter(Inheritance)
        inheritance = self._parse(
            _RETRAINING, lambda data: adapter.validate_python(unsealed(json.loads(data), True))
        )
        is_kept = ~model.is_set_aside
        log = Log(
            model.columns,
            model.users,
            model.items,
            filtered(model.histories, is_kept),
            times[is_kept],
            is_new=np.zeros(np.count_nonzero(is_kept), bool),
            is_unlearned=is_unlearned[is_kept],
        )
        weights = self.subfolder(self.outcome().part or FINAL)
        return Parent(Settings(**self.inputs()["asked"]), model, log, inheritance, weights)

    def model_digest(self) -> str:
        """Tells the finished model from any other. Its description has the weights' checksums."""
        return hashlib.sha256(remote.read(remote.join(self._model_path, DESCRIPTION))).hexdigest()

    @property
    def _model_path(self) -> remote.Location:
        return remote.join(self.location, _MODEL)


def _read_events(data: bytes) -> tuple[Floats, Mask]:
    try:
        with np.load(io.BytesIO(data)) as arrays:
            return arrays["times"], arrays["is_unlearned"]
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(error) from None
