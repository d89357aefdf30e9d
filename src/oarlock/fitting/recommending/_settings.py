"""A recommender's settings, as flags and the keywords of `oarlock.fit` give them."""

import os
from pathlib import Path
from typing import Annotated, Self

import pydantic
from pydantic import Field, PositiveInt

from oarlock._base import remote
from oarlock._base.checks import suggest
from oarlock._base.options import option
from oarlock.data.spelling import folded_name
from oarlock.models.retrieval.events import Columns
from oarlock.models.retrieval.model import POPULAR, RANK, SCORE, SIMILAR
from oarlock.models.retrieval.network import HEADS, Family, Network


class Settings(pydantic.BaseModel, extra="forbid", frozen=True, strict=True):
    """All settings. docs/guides/recommending.md says what each one means."""

    user: str | None = None
    item: str | None = None
    time: str | None = None
    init_from: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: PositiveInt = 100
    patience: PositiveInt = 2
    dim: Annotated[int, Field(ge=HEADS, le=1024, multiple_of=HEADS)] = 128
    history: Annotated[int, Field(ge=2, le=1024)] = 64
    blocks: Annotated[int, Field(ge=1, le=8)] = 1

    @classmethod
    def of(cls, **given: object) -> Self:
        """Checks the user's settings. One that is None or empty counts as not given."""
        values = {
            name: x
            for name, x in given.items()
            if not (x is None or (type(x) in (list, tuple) and not x))
        }
        for name in values.keys() - cls.model_fields.keys():
            advice = suggest(name, cls.model_fields)
            raise ValueError(f"A recommender has no setting {name!r}. {advice}")
        parent = values.get("init_from")
        if isinstance(parent, str | os.PathLike):
            absolute = parent if remote.is_remote(parent) else Path(parent).resolve()
            values["init_from"] = os.fspath(absolute)
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            raise ValueError(
                f"{details['loc'][0]} is {details['input']!r:.200}. {details['msg']}."
            ) from None

    def inheriting(self, parent: "Settings") -> "Settings":
        """Returns the settings of a retrain, which has the columns and the shapes of its parent."""
        fixed = {
            name: getattr(parent, name)
            for name in ("user", "item", "time", "dim", "history", "blocks")
        }
        for name in fixed.keys() & self.model_fields_set:
            if getattr(self, name) != fixed[name]:
                raise ValueError(
                    f"{self.init_from} has {name} = {fixed[name]!r}, not {getattr(self, name)!r}. "
                    "A retrain cannot change that. Leave it out, or train from scratch."
                )
        return self.model_copy(update=fixed)

    def columns(self) -> Columns:
        """Returns the log's columns, if they are complete and can name those of a result."""
        if self.user is None or self.item is None:
            raise ValueError(
                "A recommender needs both the column of users and the column of items. Name them "
                f"with {option('user')} and {option('item')}."
            )
        columns = Columns(self.user, self.item, self.time)
        if len(set(map(folded_name, columns.names))) < len(columns.names):
            raise ValueError("The user, the item and the time must be three different columns.")
        for name in self.user, self.item:
            if folded_name(name) in (RANK, SCORE, POPULAR, SIMILAR):
                raise ValueError(
                    f"The column {name!r} has the name of a column that is added to the "
                    "recommendations. Rename it in the data."
                )
        return columns

    def network(self, family: Family) -> Network:
        return Network(family, self.dim, self.history, self.blocks if family == "sequence" else 0)
