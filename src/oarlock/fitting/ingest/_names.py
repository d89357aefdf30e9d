"""Which columns a job reads, as the files spell them."""

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.data._times import is_named_as_time
from oarlock.data.sources import ColumnError, Source
from oarlock.fitting._config import Config
from oarlock.fitting.ingest._uses import Use
from oarlock.models.schema._schema import Schema


@dataclass(frozen=True)
class Names:
    #: With its columns spelled as the files have them.
    config: Config
    label: str
    #: The columns whose use is to be fitted, with None where the data is to decide.
    uses: dict[str, Use | None]
    #: All that the model reads.
    inputs: list[str]
    #: With the reason.
    left_out: dict[str, str]


def names_in(sources: Sequence[Source], config: Config, known: Schema | None) -> Names:
    def find(name: str) -> str:
        return next((source for source in sources if name in source), sources[0]).find(name)

    if config.label is None:
        raise ValueError("Name the column to predict with --label.")
    label = known.label.column if known else find(config.label)
    weight, split_by = (name and find(name) for name in (config.weight, config.split_by))
    config = config.replace(label=label, weight=weight, split_by=split_by)
    if label in (weight, split_by):
        raise ValueError(f"{label!r} is the label, so it cannot also weigh or split the rows.")
    # By folded name over all files, so that a column which some file lacks is an error.
    everywhere = {name.casefold(): name for source in sources[::-1] for name in source.columns}
    others = [name for _, name in sorted(everywhere.items()) if name.casefold() != label.casefold()]
    if known:
        used = {name.casefold() for name in known.columns}
        left_out = {name: "not in the model" for name in others if name.casefold() not in used}
        return Names(config, label, {}, known.columns, left_out)
    asked = {find(column): use for column, use in config.columns.items()}
    declared = [find(name) for own in config.features or () for name in own.columns]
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
    return Names(config, label, uses, list(dict.fromkeys([*uses, *declared])), left_out)


def unused_times(sources: Sequence[Source], names: Names) -> list[str]:
    """Columns that the model leaves out, but which may still say when a row happened."""

    def is_readable(name: str) -> bool:
        try:
            next(sources[0].chunks([name]), None)
        except ColumnError:
            return False
        return all(name in source for source in sources)

    left_out = [name for name in names.left_out if name != names.config.weight]
    return [name for name in left_out if is_named_as_time(name) and is_readable(name)]
