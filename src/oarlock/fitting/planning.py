"""Describes a job to the planner: from its data, from its run folder, or from a list of tables."""

import dataclasses
import os
import posixpath
import tomllib
from collections.abc import Sequence
from typing import Any

from oarlock._base import notices, remote
from oarlock._base.types import JsonObject
from oarlock.cost import Traffic
from oarlock.data.scanning import read_chunks
from oarlock.data.sources import Source, open_sources
from oarlock.embedding import Feature
from oarlock.fitting._listed_tables import read_listed_tables
from oarlock.fitting._preparation import prepare_job, read_hints
from oarlock.fitting._ranker import Ranker
from oarlock.fitting.config import Config
from oarlock.fitting.run_folder import RunFolder, has_model_description

#: The settings that can be tried on a run, since they leave its columns as they are.
_SIZE_SETTINGS = {"model", "members", "dim", "hidden", "batch_size"}


@dataclasses.dataclass(frozen=True)
class Described:
    """What the planner needs to know of a job.

    Attributes:
        features: The job's tables.
        traffic: What a step does with them.
        run: The folder of the run that had just these settings, if there is one.
    """

    features: dict[str, Feature]
    traffic: Traffic
    run: str | None = None


def describe(paths: Sequence[str], config: str | None, **flags: Any) -> Described:
    """Describes the job that `oarlock plan` was given.

    Args:
        paths: Data, or else one run folder or one TOML file.
        config: A TOML file of settings.
        **flags: Further arguments of `Config.of`. Those that are None are ignored.
    """
    flags = {name: value for name, value in flags.items() if value is not None}
    file = next((path for path in paths if path.lower().endswith(".toml")), None)
    run = next(filter(has_model_description, paths), None)
    if file is None and run is None:
        return _describe_data(paths, Config.of(config, **flags))
    if len(paths) > 1 or (file and config):
        raise ValueError(
            f"{file or run} is a whole job, so give it alone. Settings for data go in --config."
        )
    data_flags = sorted(flags.keys() - _SIZE_SETTINGS)
    if data_flags:
        raise ValueError(f"--{data_flags[0]} is for data, and {paths[0]} has its columns already.")
    if run is not None:
        return _describe_run(run, Config.of(config, **flags))
    return _describe_file(paths[0], flags)


def _describe_file(file: str, flags: JsonObject) -> Described:
    """A TOML file either lists tables, or has the settings of the run whose folder it is in."""
    try:
        values = tomllib.loads(remote.read(file).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError):
        # `Config.of` explains what is wrong with it.
        values = {}
    if "tables" in values:
        return Described(*read_listed_tables(file, values | flags))
    settings = Config.of(file, **flags)
    folder = posixpath.dirname(file) or os.curdir
    if not has_model_description(folder):
        raise ValueError(
            f"{file} does not tell how large the tables are. List them as [[tables]] with name, "
            "rows and dim, or give the data or a run folder, with this file as --config."
        )
    return _describe_run(folder, settings)


def _describe_run(path: str, asked: Config) -> Described:
    folder = RunFolder(path)
    saved = folder.config()
    config = saved.replace(**asked.model_dump(include=_SIZE_SETTINGS))
    if config.dim != saved.dim:
        config = config.without("dims", "numeric_dim")
    ranker = Ranker(
        folder.schema(), config, folder.inputs()["rows"], has_stacked_tables=folder.is_version_2()
    )
    is_unchanged = config.model_dump() == saved.model_dump()
    return Described(ranker.features(), ranker.traffic(), path if is_unchanged else None)


def _describe_data(data: Sequence[str], config: Config) -> Described:
    with open_sources(data, read_hints(config)) as sources:
        label = _guess_label(sources[0], config) if config.label is None else None
        if label is not None:
            notices.inform(f"Taking {label!r}, which has two values, for the label. See --label.")
            config = config.replace(label=label)
        with prepare_job(sources, [], config) as job:
            ranker = job.first.ranker()
    return Described(ranker.features(), ranker.traffic())


def _guess_label(source: Source, config: Config) -> str | None:
    """Returns the first column with two values. Which one is the label hardly changes a plan."""
    chunk = next(read_chunks([source], source.columns, notations={}))
    for name, cells in chunk.items():
        values = set(cells.to_list())
        if name not in config.columns and len(values) == 2 and None not in values:
            return name
    return None
