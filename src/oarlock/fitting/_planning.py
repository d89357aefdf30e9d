"""What the planner needs to know of a job: from its data, its run folder or a list of tables."""

import contextlib
import dataclasses
import os
import posixpath
import tomllib
from collections.abc import Callable, Sequence
from typing import Any

from oarlock._base import remote
from oarlock.cost import Traffic
from oarlock.data._examples import rows_of
from oarlock.data.sources import Source, opened
from oarlock.embedding import Feature
from oarlock.fitting._config import Config
from oarlock.fitting._fit import expected
from oarlock.fitting._job import planned
from oarlock.fitting._listed import listed_job
from oarlock.fitting._ranker import Ranker
from oarlock.fitting._run import RunFolder

#: The settings that leave a run's columns as they are.
_RESIZING = {"model", "members", "dim", "hidden", "batch_size"}


@dataclasses.dataclass(frozen=True)
class Described:
    features: dict[str, Feature]
    traffic: Traffic
    #: The folder of the run that had just these settings, if there is one.
    run: str | None = None


def describe(
    paths: Sequence[str], config: str | None, note: Callable[[str], None], **flags: Any
) -> Described:
    """`paths` are data, or else one run folder or TOML file. `flags` are `Config.of`'s."""
    flags = {name: value for name, value in flags.items() if value is not None}
    file = next((path for path in paths if path.lower().endswith(".toml")), None)
    run = next((path for path in paths if _is_run(path)), None)
    if file is None and run is None:
        return _of_data(paths, Config.of(config, **flags), note)
    if len(paths) > 1 or (file and config):
        raise ValueError(
            f"{file or run} is a whole job, so give it alone. Settings for data go in --config."
        )
    if stray := sorted(flags.keys() - _RESIZING):
        raise ValueError(f"--{stray[0]} is for data, and {paths[0]} has its columns already.")
    if run is not None:
        return _of_run(run, Config.of(config, **flags))
    assert file is not None
    if "tables" in (values := _read(file)):
        return Described(*listed_job(file, values | flags))
    settings, folder = Config.of(file, **flags), posixpath.dirname(file) or os.curdir
    if not _is_run(folder):
        raise ValueError(
            f"{file} does not tell how large the tables are. List them as [[tables]] with name, "
            "rows and dim, or give the data or a run folder, with this file as --config."
        )
    return _of_run(folder, settings)


def _is_run(path: str) -> bool:
    return remote.names(path) >= {"config.toml", "schema.json"}


def _read(file: str) -> dict[str, Any]:
    # `Config.load` reports a file that is not TOML.
    with contextlib.suppress(tomllib.TOMLDecodeError, UnicodeDecodeError):
        return tomllib.loads(remote.read(file).decode("utf-8-sig"))
    return {}


def _of_data(data: Sequence[str], config: Config, note: Callable[[str], None]) -> Described:
    with opened(data, expected(config), note) as sources:
        if config.label is None and (label := _likely_label(sources, config)):
            note(f"Taking {label!r}, which has two values, for the label. See --label.")
            config = config.replace(label=label)
        with planned(sources, [], config, note) as job:
            ranker = job.first.ranker()
    return Described(ranker.features(), ranker.traffic())


def _likely_label(sources: Sequence[Source], config: Config) -> str | None:
    """Which of the columns with two values it is hardly changes a plan."""
    names = [name for name in sources[0].columns if name not in config.columns]
    _, _, chunk = next(rows_of(sources[:1], sources[0].columns))
    values = {name: set(chunk[name].to_list()) for name in names}
    return next((name for name, own in values.items() if len(own) == 2 and None not in own), None)


def _of_run(path: str, asked: Config) -> Described:
    folder = RunFolder(path)
    saved = folder.config()
    config = saved.replace(**asked.model_dump(include=_RESIZING))
    # A run of format version 1 has not kept its rows, which change only the schedules.
    ranker = Ranker(folder.schema(), config, folder.inputs().get("rows") or 1)
    is_same = config.model_dump() == saved.model_dump()
    return Described(ranker.features(), ranker.traffic(), path if is_same else None)
