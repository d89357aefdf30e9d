"""The settings that a run takes from the one that it starts from."""

from collections.abc import Sequence
from typing import Any

from oarlock._base.checks import difference
from oarlock.data.sources import Source
from oarlock.fitting._config import Config
from oarlock.fitting._run import RunFolder

#: The settings that give the weights their shapes and their meaning.
_FIXED = {"label", "task", "positive", "model", "members", "dim", "hidden", "crosses", "columns"}
_FIXED |= {"features"}
#: Those that carry over unless they are set, as they do not follow from the day's rows.
_INHERITED = {"table_learning_rate", "dense_learning_rate", "unknown_rate", "weight"}
_INHERITED |= {"negative_rate", "min_count", "max_values"}
#: And those that carry over only if the user has chosen them, for this run or an earlier one.
_CHOICES = "batch_size", "validation_fraction", "split", "split_by"


def inherited(asked: Config, parent: RunFolder) -> Config:
    """All but the split, which depends on today's files."""
    old = parent.config()
    if not parent.checkpoints.steps():
        raise ValueError(f"{parent.location} has no checkpoint to start from.")
    fixed = old.model_dump(include=_FIXED)
    given = asked.model_dump(include=_FIXED, exclude_none=True)
    # Leaving out a column that the model never had is no change.
    named = {k: v for k, v in given.pop("columns").items() if k in old.columns or v != "ignore"}
    given |= {"features": asked.model_dump()["features"]} if asked.features else {}
    if change := difference(fixed, fixed | given | {"columns": old.columns | named}):
        raise ValueError(
            f"{parent.location} has {change}, and its weights fit nothing else. Leave that setting "
            "out, or train without --init-from."
        )
    config = asked.replace(**fixed).filled(**old.model_dump(include=_INHERITED))
    if config.weight == old.weight:
        config = config.filled(weight_is_count=old.weight_is_count)
    return config.filled(batch_size=choices(asked, parent).get("batch_size"))


def with_inherited_split(
    config: Config, asked: Config, parent: RunFolder, sources: Sequence[Source]
) -> Config:
    old, chosen = parent.config(), choices(asked, parent)
    config = config.filled(validation_fraction=chosen.get("validation_fraction"))
    if asked.split_by or asked.split == "random":
        return config
    if chosen.get("split") == "random":
        return config.replace(split="random")
    # A column that was only found, and that the model does not read, may be absent today.
    is_there = all(old.split_by in source for source in sources) if old.split_by else False
    if "split_by" not in chosen and not is_there:
        return config
    config = config.replace(split_by=chosen.get("split_by", old.split_by))
    config = config.filled(split=chosen.get("split", old.split))
    if config.split == old.split == "groups":
        # With the same share, each member holds out the same groups every day.
        config = config.filled(validation_fraction=old.validation_fraction)
    return config


def choices(asked: Config, parent: RunFolder | None) -> dict[str, Any]:
    """What the user has chosen, for this run or along the chain of retrains that led to it."""
    earlier = {}
    if parent is not None:
        inputs = parent.inputs()
        earlier = inputs.get("choices", inputs["asked"])
    if asked.split_by or asked.split == "random":
        earlier = {k: v for k, v in earlier.items() if k not in ("split", "split_by")}
    elif asked.split:
        earlier = {k: v for k, v in earlier.items() if k != "split"}
    chosen = {name: getattr(asked, name) or earlier.get(name) for name in _CHOICES}
    return {name: value for name, value in chosen.items() if value is not None}
