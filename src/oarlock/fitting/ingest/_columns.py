"""Decides which columns a job reads, and finds how the files spell their names."""

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.data.sources import ColumnError, Source
from oarlock.data.times import is_named_as_time
from oarlock.fitting.config import Config, Use
from oarlock.models.schema import Schema


@dataclass(frozen=True)
class ColumnRoles:
    """The part that each column plays.

    Attributes:
        label: The column to predict.
        weight: The column of the rows' weights, if there is one.
        split_by: The column that the user has named to split the rows by.
        inputs: All columns that the model may read.
        uses: Those whose features are to be fitted, with None where the data is to decide how.
        declared: Those that a declared feature reads.
        left_out: The other columns, each with the reason.
    """

    label: str
    weight: str | None
    split_by: str | None
    inputs: list[str]
    uses: dict[str, Use | None]
    declared: list[str]
    left_out: dict[str, str]


def assign_roles(sources: Sequence[Source], config: Config, schema: Schema | None) -> ColumnRoles:
    """Matches the settings' names with the files'. A known `schema` fixes the label and inputs.

    Raises:
        ValueError: If a column that is named is not there, or if the label has a second role.
    """

    def find(name: str) -> str:
        return next((source for source in sources if name in source), sources[0]).find(name)

    if config.label is None:
        raise ValueError("Name the column to predict with --label.")
    label = find(config.label) if schema is None else schema.head.column
    weight = find(config.weight) if config.weight else None
    split_by = find(config.split_by) if config.split_by else None
    if label in (weight, split_by):
        raise ValueError(f"{label!r} is the label, so it cannot also weigh or split the rows.")
    others = [name for name in _all_columns(sources) if name.casefold() != label.casefold()]

    if schema is not None:
        used = {name.casefold() for name in schema.columns}
        left_out = {name: "not in the model" for name in others if name.casefold() not in used}
        return ColumnRoles(label, weight, split_by, schema.columns, {}, [], left_out)

    asked = {find(column): use for column, use in config.columns.items()}
    declared = [find(name) for feature in config.features or () for name in feature.columns]
    if label in [*asked, *declared]:
        raise ValueError(f"{label!r} is the label, so it cannot also be a column of the model.")
    left_out = {name: "as asked" for name, use in asked.items() if use == "ignore"}
    if weight and asked.get(weight, "ignore") == "ignore":
        left_out[weight] = "the weight"
    uses = {
        name: asked.get(name)
        for name in others
        if name not in left_out and (name in asked or name not in declared)
    }
    inputs = list(dict.fromkeys([*uses, *declared]))
    return ColumnRoles(label, weight, split_by, inputs, uses, declared, left_out)


def unused_time_columns(sources: Sequence[Source], roles: ColumnRoles) -> list[str]:
    """Returns columns that the model leaves out, but which may still say when a row happened."""

    def is_readable(name: str) -> bool:
        try:
            next(sources[0].tables([name]), None)
        except ColumnError:
            return False
        return all(name in source for source in sources)

    left_out = [name for name in roles.left_out if name != roles.weight]
    return [name for name in left_out if is_named_as_time(name) and is_readable(name)]


def _all_columns(sources: Sequence[Source]) -> list[str]:
    """Returns the sorted columns of all files, so that one which some file lacks is an error."""
    spellings: dict[str, str] = {}
    for source in sources:
        for name in source.columns:
            spellings.setdefault(name.casefold(), name)
    return [spellings[folded] for folded in sorted(spellings)]
