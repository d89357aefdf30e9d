"""Decides which columns a job reads, and finds how the files spell their names."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from oarlock._base.options import option
from oarlock.data.sources import ColumnError, Source
from oarlock.data.spelling import folded_name
from oarlock.data.times import is_named_as_time
from oarlock.fitting.config import Config, Use
from oarlock.fitting.ingest._side_files import read_side_tables, update_side_tables
from oarlock.models.schema import Schema, SideTable


@dataclass(frozen=True)
class ColumnRoles:
    """The part that each column plays.

    Attributes:
        labels: The columns to predict.
        weight: The column of the rows' weights, if there is one.
        split_by: The column that the user has named to split the rows by.
        inputs: All columns that the model may read.
        uses: Those whose features are to be fitted, with None where the data is to decide how.
        declared: Those that a declared feature reads.
        left_out: The other columns, each with the reason.
        side_tables: They give some of the inputs.
    """

    labels: list[str]
    weight: str | None
    split_by: str | None
    inputs: list[str]
    uses: dict[str, Use | None]
    declared: list[str]
    left_out: dict[str, str]
    side_tables: list[SideTable]

    @property
    def side_columns(self) -> set[str]:
        return {name for table in self.side_tables for name in table.columns}


def assign_roles(
    sources: Sequence[Source],
    side_files: Sequence[Sequence[Source]],
    config: Config,
    schema: Schema | None,
) -> ColumnRoles:
    """Matches the settings' names with the files'. A known `schema` fixes the labels and inputs.

    Raises:
        ValueError: If a column that is named is not there, or if a label has a second role.
    """

    def find(name: str) -> str:
        return next((source for source in sources if name in source), sources[0]).find(name)

    if not config.labels:
        raise ValueError(f"Name the column to predict with {option('label')}.")
    labels = (
        list(dict.fromkeys(map(find, config.labels))) if schema is None else schema.head.columns
    )
    weight = find(config.weight) if config.weight else None
    split_by = find(config.split_by) if config.split_by else None
    for label in labels:
        if label in (weight, split_by):
            raise ValueError(f"{label!r} is the label, so it cannot also weigh or split the rows.")
    folded_labels = {label.casefold() for label in labels}
    others = [name for name in _all_columns(sources) if name.casefold() not in folded_labels]

    if schema is not None:
        used = {name.casefold() for name in schema.request_columns}
        left_out = {name: "not in the model" for name in others if name.casefold() not in used}
        tables = update_side_tables(schema.side_tables, side_files)
        return ColumnRoles(labels, weight, split_by, schema.columns, {}, [], left_out, tables)

    tables = read_side_tables(side_files, sources, labels)
    of_side = {folded_name(name): name for table in tables for name in table.columns}
    others += of_side.values()

    def find_input(name: str) -> str:
        return of_side.get(folded_name(name)) or find(name)

    asked = {find_input(column): use for column, use in config.columns.items()}
    declared = [find_input(name) for feature in config.features or () for name in feature.columns]
    for label in labels:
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
    tables = with_only(tables, inputs)
    return ColumnRoles(labels, weight, split_by, inputs, uses, declared, left_out, tables)


def with_only(tables: Sequence[SideTable], columns: Collection[str]) -> list[SideTable]:
    """Drops the other columns, which a model must not store, and the tables that have no more."""
    reduced = [
        dataclasses.replace(table, columns={k: x for k, x in table.columns.items() if k in columns})
        for table in tables
    ]
    return [table for table in reduced if table.columns]


def unused_time_columns(sources: Sequence[Source], roles: ColumnRoles) -> list[str]:
    """Returns columns that the model leaves out, but which may still say when a row happened."""

    def is_readable(name: str) -> bool:
        try:
            next(sources[0].tables([name]), None)
        except ColumnError:
            return False
        return all(name in source for source in sources)

    left_out = [name for name in roles.left_out if name != roles.weight and name in sources[0]]
    return [name for name in left_out if is_named_as_time(name) and is_readable(name)]


def _all_columns(sources: Sequence[Source]) -> list[str]:
    """Returns the sorted columns of all files, so that one which some file lacks is an error."""
    spellings: dict[str, str] = {}
    for source in sources:
        for name in source.columns:
            spellings.setdefault(name.casefold(), name)
    return [spellings[folded] for folded in sorted(spellings)]
