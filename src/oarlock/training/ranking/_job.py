"""Everything that is decided before the first step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from oarlock.data._examples import hold_out, read_labelled
from oarlock.data._files import DataFile
from oarlock.data._labels import Label
from oarlock.data._schema import Decision, Schema, infer
from oarlock.training.ranking._config import Config
from oarlock.training.ranking._ranker import Examples
from oarlock.training.ranking._scoring import both_classes


@dataclass(frozen=True)
class Job:
    config: Config
    schema: Schema
    decisions: list[Decision]
    training: Examples
    validation: Examples


def plan(
    files: Sequence[DataFile],
    held_files: Sequence[DataFile],
    config: Config,
    note: Callable[[str], None],
    known: Schema | None = None,
    grow: bool = False,
) -> Job:
    """A `known` schema is used as it is, or if it may `grow`, with today's new values too."""
    if config.label is None:
        raise ValueError("Name the column to predict with --label.")
    name = files[0].find(config.label)
    # By folded name over all files, so that a column which some file lacks is an error.
    everywhere = {column.casefold(): column for file in files[::-1] for column in file.columns}
    if known is None:
        uses = {
            next((file for file in files if column in file), files[0]).find(column): use
            for column, use in config.columns.items()
        }
        if name in uses:
            raise ValueError(f"{name!r} is the label, so it cannot also be set to {uses[name]!r}.")
        left_out = {column: "as asked" for column, use in uses.items() if use == "ignore"}
        columns = [c for _, c in sorted(everywhere.items()) if c != name and c not in left_out]
    else:
        name, columns = known.label.column, known.columns
        used = {column.casefold() for column in (name, *columns)}
        why = "not in the model"
        left_out = {column: why for folded, column in everywhere.items() if folded not in used}

    table = read_labelled(files, columns, name, note)
    label = Label.infer(name, table[name], config.positive) if known is None else known.label
    if not held_files:
        held = hold_out(label.encode(table[name]), config.validation_fraction, config.seed)
        table, held_table = table.filter(~held), table.filter(held)
    if known is None:
        schema, decisions = infer(table, label, uses)
    else:
        schema = known.grown(table) if grow else known
        decisions = schema.decisions(known)
    decisions += [Decision(column, "ignore", reason) for column, reason in left_out.items()]
    if held_files:
        held_table = read_labelled(held_files, schema.columns, name, note)

    def encode(rows: pa.Table) -> Examples:
        return Examples(schema.encode(rows), both_classes(label, rows))

    config = config.resolved(len(table)).replace(
        label=name, positive=label.positive, columns={d.column: d.use for d in decisions}
    )
    return Job(config, schema, decisions, encode(table), encode(held_table))
