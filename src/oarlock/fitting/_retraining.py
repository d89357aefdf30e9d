"""Decides what a retrain takes from the run that it starts from, its parent."""

import collections
from collections.abc import Sequence

from oarlock._base import notices
from oarlock._base.checks import difference
from oarlock._base.options import option
from oarlock._base.types import Json, JsonObject
from oarlock.data.sources import Source
from oarlock.fitting.config import Config
from oarlock.fitting.run_folder import RunFolder, digest_key, is_same_data

#: These give the weights their shapes and their meaning, and so cannot change.
_FIXED = {
    "label",
    "task",
    "positive",
    "model",
    "members",
    "dim",
    "dims",
    "numeric_dim",
    "hidden",
    "crosses",
    "columns",
    "features",
}
#: These carry over unless they are set, as they do not follow from the day's rows.
_INHERITED = {
    "table_learning_rate",
    "dense_learning_rate",
    "unknown_rate",
    "weight",
    "negative_rate",
    "min_count",
    "max_values",
}
#: These carry over only if the user has chosen them, for this run or an earlier one.
_CHOICES = "batch_size", "validation_fraction", "split", "split_by"


def inherit_settings(asked: Config, parent: RunFolder) -> Config:
    """Adds the parent's settings, but for the split, which depends on today's files.

    Raises:
        ValueError: If the parent has no model, or if a setting that cannot change is changed.
    """
    old = parent.config()
    if not parent.checkpoints.steps():
        raise ValueError(f"{parent.location} has no checkpoint to start from.")
    fixed = old.model_dump(include=_FIXED)
    wanted = fixed | asked.model_dump(include=_FIXED, exclude_none=True)
    # Leaving out a column that the model never had is no change.
    wanted["columns"] = old.columns | {
        name: use for name, use in asked.columns.items() if name in old.columns or use != "ignore"
    }
    # A setting by column need not repeat what was worked out for the other columns.
    for setting in "dims", "task", "positive":
        if isinstance(fixed[setting], dict) and wanted[setting] != fixed[setting]:
            wanted[setting] = _overridden(fixed[setting], wanted[setting])
    if asked.features:
        wanted["features"] = asked.model_dump()["features"]
    change = difference(fixed, wanted)
    if change is not None:
        raise ValueError(
            f"{parent.location} has {change}, and its weights fit nothing else. Leave that setting "
            f"out, or train without {option('init_from')}."
        )
    config = asked.replace(**fixed).with_defaults(**old.model_dump(include=_INHERITED))
    if config.weight == old.weight:
        config = config.with_defaults(weight_is_count=old.weight_is_count)
    return config.with_defaults(batch_size=users_choices(asked, parent).get("batch_size"))


def _overridden(stored: JsonObject, given: Json) -> JsonObject:
    """Applies a setting that has one value for all columns, or values for some of them."""
    if not isinstance(given, dict):
        return dict.fromkeys(stored, given)
    spellings = {name.casefold(): name for name in stored}
    return stored | {str(spellings.get(name.casefold(), name)): x for name, x in given.items()}


def inherit_split(
    config: Config, asked: Config, parent: RunFolder, sources: Sequence[Source]
) -> Config:
    """Adds the parent's way of picking validation rows, unless the user has asked for another."""
    old = parent.config()
    chosen = users_choices(asked, parent)
    config = config.with_defaults(validation_fraction=chosen.get("validation_fraction"))
    if _replaces_split(asked):
        return config
    if chosen.get("split") == "random":
        return config.replace(split="random")
    # A column that was only found, and that the model does not read, may be absent today.
    is_there = old.split_by is not None and all(old.split_by in source for source in sources)
    if "split_by" not in chosen and not is_there:
        return config
    config = config.replace(split_by=chosen.get("split_by", old.split_by))
    config = config.with_defaults(split=chosen.get("split", old.split))
    if config.split == old.split == "groups":
        # With the same share, each member holds out the same groups every day.
        config = config.with_defaults(validation_fraction=old.validation_fraction)
    return config


def find_repeated_files(
    files: Sequence[JsonObject], learned: Sequence[JsonObject], parent: RunFolder
) -> list[int]:
    """Returns the positions of the files whose rows would count twice, and tells of them.

    Raises:
        ValueError: If no other file is left.
    """
    by_digest = collections.defaultdict(list)
    for old in learned:
        by_digest[digest_key(old), old[digest_key(old)]].append(old)
    repeated = [
        position
        for position, file in enumerate(files)
        if any(
            is_same_data(old, file)
            for key in ("digest", "sha256")
            for old in by_digest[key, file.get(key)]
        )
    ]
    if not repeated:
        return []
    names = files[repeated[0]]["name"]
    if len(repeated) > 1:
        names += f" and {len(repeated) - 1:,} more of the files"
    problem = f"{parent.location} has already learned from {names}, whose rows would count twice"
    if len(repeated) == len(files):
        raise ValueError(f"{problem}. Give it new rows, or train without {option('init_from')}.")
    notices.inform(f"{problem}. They are skipped.")
    return repeated


def users_choices(asked: Config, parent: RunFolder | None) -> JsonObject:
    """Returns what the user has chosen, for this run or along the retrains that led to it."""
    earlier: JsonObject = {}
    if parent is not None:
        inputs = parent.inputs()
        # A run of format version 2 has recorded only what it was asked for itself.
        earlier |= inputs["choices" if "choices" in inputs else "asked"]
    if _replaces_split(asked):
        earlier.pop("split", None)
        earlier.pop("split_by", None)
    choices = earlier | asked.model_dump(exclude_none=True)
    return {name: choices[name] for name in _CHOICES if choices.get(name) is not None}


def _replaces_split(asked: Config) -> bool:
    return bool(asked.split_by) or asked.split == "random"
