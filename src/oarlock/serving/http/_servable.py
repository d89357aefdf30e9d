"""What both protocols need of a model: named inputs and outputs, and rows that can be joined."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from oarlock._base.trees import by_name
from oarlock._base.types import HostArray, Json, PyTree
from oarlock.data.broadcasting import count_broadcast_rows
from oarlock.data.in_memory import match_names
from oarlock.models.heads import ClassValue
from oarlock.models.schema import Coverage
from oarlock.runtime.batching import LARGEST
from oarlock.serving.http._json import Response
from oarlock.serving.http._limits import MAX_NAMES, Limits, Refusal

#: The name of a model's output, if it has only one.
PREDICTION = "prediction"
#: TensorFlow Serving's name for the outputs that a request gets unless it asks for others.
DEFAULT_SIGNATURE = "serving_default"

#: A cell for each row, or one cell for all of them.
Column: TypeAlias = list[Json] | HostArray
#: By name, arrays with a first axis of rows.
Outputs: TypeAlias = dict[str, HostArray]
#: A request's columns, and the function that answers it once they have been predicted.
Parsed: TypeAlias = tuple[Mapping[str, Column], Callable[[Outputs], Response]]


class TensorType(NamedTuple):
    """The type of one row of an input or an output. Text has the dtype `str`."""

    dtype: np.dtype
    #: It has -1 for an axis of any length.
    shape: tuple[int, ...] = ()


class Query(NamedTuple):
    """The checked inputs of one request."""

    rows: int
    columns: dict[str, Column]


class Servable(abc.ABC):
    """Adapts one kind of `Predictor`.

    Attributes:
        inputs: What each request must have.
        outputs: What `predict` gives. `warm_up` finds them.
        optional_inputs: What else a request may have.
        list_columns: The inputs in which a flat list beside single values is one cell.
        classes: Those of a classification.
        may_join: Whether a row's result is independent of the other rows in its batch.
        coverage: The counts of missing and unknown values, for a model that knows of such.
    """

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    optional_inputs: Collection[str] = ()
    list_columns: Collection[str] = ()
    classes: Sequence[ClassValue] = ()
    may_join = True
    coverage: Coverage | None = None

    @property
    def signatures(self) -> dict[str, list[str]]:
        """The outputs of each signature that TensorFlow Serving's clients can name."""
        return {DEFAULT_SIGNATURE: list(self.outputs)}

    def find_inputs(self, names: Collection[str]) -> Mapping[str, str]:
        """Returns the request's name for each input, or raises a ValueError for an absent one."""
        if len(names) > MAX_NAMES:
            raise Refusal(
                413, f"The request has over {MAX_NAMES:,} columns. Send the model's only."
            )
        found = {name: name for name in self.inputs if name in names}
        if len(found) < len(self.inputs):
            found = {name: str(key) for name, key in match_names(list(self.inputs), names).items()}
        return found | {name: name for name in self.optional_inputs if name in names}

    def read(self, columns: Mapping[str, Column], limits: Limits) -> Query:
        """Checks what `find_inputs` has found. A ValueError names the column that is wrong."""
        rows = count_broadcast_rows(columns, may_repeat=columns)
        limits.check_rows(rows)
        return Query(rows, self._checked(columns, rows))

    def warm_up(self) -> None:
        """Compiles the model for every size of batch that it pads to."""
        sizes = [2**n for n in range(LARGEST.bit_length())] if self.may_join else [1]
        for rows in sizes:
            outputs = self.predict([Query(rows, self._checked(self._blank_row(), rows))])
        self.outputs = {name: TensorType(x.dtype, x.shape[1:]) for name, x in outputs.items()}

    @abc.abstractmethod
    def predict(self, queries: Sequence[Query]) -> Outputs:
        """Predicts the rows of all queries in turn. Bad rows raise a ValueError or a TypeError."""

    @abc.abstractmethod
    def _checked(self, columns: Mapping[str, Column], rows: int) -> dict[str, Column]:
        """Returns the columns in the form that `predict` joins."""

    @abc.abstractmethod
    def _blank_row(self) -> dict[str, Column]:
        """Returns a row that any model of this kind accepts."""


def named_outputs(result: PyTree) -> Outputs:
    """Names each array of a `Predictor`'s result by its path."""
    return {name or PREDICTION: values for name, values in by_name(result).items()}
