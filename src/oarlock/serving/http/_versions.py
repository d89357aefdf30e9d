"""Keeps the highest sound version in a folder loaded. One is swapped in only once it is warm."""

import contextlib
import os
import re
from collections.abc import Hashable
from typing import NamedTuple

from oarlock._base import notices, remote
from oarlock._base.checks import describe_error
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.retrieval.model import Recommender
from oarlock.serving._custom import CustomModel
from oarlock.serving._load import load
from oarlock.serving._predictor import Predictor
from oarlock.serving.http._custom_model import ServedCustomModel
from oarlock.serving.http._ready_model import ServedReadyModel
from oarlock.serving.http._recommender import ServedRecommender
from oarlock.serving.http._servable import Servable
from oarlock.storage.exports import DESCRIPTION

_is_version = re.compile(r"[0-9]{1,18}").fullmatch


class Version(NamedTuple):
    number: int
    model: Servable
    #: Changes if the folder's files do.
    stamp: Hashable


class _Refused(NamedTuple):
    stamp: Hashable
    reason: str


class Versions:
    """One thread calls `refresh`, and any may read the attributes, which are replaced whole.

    Args:
        location: An export, which counts as version 1, or a folder of them named by numbers.

    Attributes:
        current: The version to serve. It is None until the first has been loaded.
        refused: By number, the versions that would be served if they were sound.
    """

    def __init__(self, location: remote.Location) -> None:
        self.current: Version | None = None
        self.refused: dict[int, _Refused] = {}
        self.location = location

    def check_exists(self) -> None:
        if not self._list():
            raise ValueError(
                f"{self.location} is no export, and has none in folders named 1, 2, and so on. "
                "Make one with `oarlock export RUN --out MODEL/1`."
            )

    def refresh(self) -> None:
        """Looks at the folder, and loads what is new. If a version is gone, the next takes over."""
        refused = {}
        for number, location in sorted(self._list().items(), reverse=True):
            stamp = _stamp(location)
            current = self.current
            is_current = current is not None and current.number == number
            if current is not None and is_current and current.stamp == stamp:
                break
            failure = self.refused.get(number)
            if failure is None or failure.stamp != stamp:
                failure = self._load(number, location, stamp)
            if failure is not None:
                refused[number] = failure
            # Damage to the files of a model that is loaded is no reason for an older one.
            if failure is None or is_current:
                break
        self.refused = refused

    def _load(self, number: int, location: remote.Location, stamp: Hashable) -> _Refused | None:
        try:
            model = _as_servable(load(location, check_whole=True))
            model.warm_up()
        # Whatever is wrong with a new version, the old one goes on serving.
        except Exception as error:
            reason = describe_error(error)
            if number not in self.refused or self.refused[number].reason != reason:
                notices.warn(f"Version {number} is refused: {reason}", collect=False)
            # A failure to read may pass while the files stay as they are, so it is tried again.
            return _Refused(None if isinstance(error, OSError) else stamp, reason)
        self.current = Version(number, model, stamp)
        notices.inform(f"Serving version {number}.")
        return None

    def _list(self) -> dict[int, remote.Location]:
        names = remote.names(self.location)
        if DESCRIPTION in names:
            return {1: self.location}
        numbered = sorted(filter(_is_version, names))
        return {int(name): remote.join(self.location, name) for name in numbered}


def _as_servable(model: Predictor) -> Servable:
    if isinstance(model, ReadyModel):
        return ServedReadyModel(model)
    if isinstance(model, Recommender):
        return ServedRecommender(model)
    if isinstance(model, CustomModel):
        return ServedCustomModel(model)
    raise ValueError(f"The server has no routes for a {type(model).__name__}.")


def _stamp(folder: remote.Location) -> Hashable:
    names = remote.names(folder)
    # An object appears whole or not at all, so a copy's progress shows in the names.
    if remote.is_remote(folder):
        return frozenset(names)
    files = set()
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(os.path.join(folder, name))
            files.add((name, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(files)
