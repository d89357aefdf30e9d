"""The registry of heads, and the types that settings and stored schemas are checked against."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

import pydantic

from oarlock.models.heads._binary import BinaryHead
from oarlock.models.heads._head import Head
from oarlock.models.heads._multiclass import MulticlassHead
from oarlock.models.heads._regression import RegressionHead

#: The keys are the values of the setting `task`, and of each head's field of that name.
HEADS: dict[str, type[Head]] = {
    "binary": BinaryHead,
    "multiclass": MulticlassHead,
    "regression": RegressionHead,
}

# Pydantic gets types that follow from the registry, which a type checker cannot evaluate.
if TYPE_CHECKING:
    Task: TypeAlias = str
    StoredHead: TypeAlias = Head
else:
    Task = Literal[tuple(HEADS)]
    StoredHead = Annotated[
        functools.reduce(operator.or_, HEADS.values()), pydantic.Field(discriminator="task")
    ]
