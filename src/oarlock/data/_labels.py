"""Binary labels, however they are spelled."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.data._views import parse_numbers

_SYNONYMS = dict.fromkeys(["true", "t", "yes", "y"], "1") | dict.fromkeys(
    ["false", "f", "no", "n"], "0"
)


@dataclass(frozen=True)
class Label:
    column: str
    negative: str
    positive: str

    @staticmethod
    def infer(column: str, values: pa.ChunkedArray, positive: str | None) -> "Label":
        """Unless `positive` is given, it is true, or the larger number, or the rarer word."""
        spellings, classes = _classes(values)
        names, counts = np.unique(classes, return_counts=True)
        if len(names) != 2:
            shown = ", ".join(map(repr, spellings.to_pylist()[:5]))
            raise ValueError(
                f"The label {column!r} needs two classes, but it has "
                + (f"only one: {shown}." if len(names) == 1 else f"{len(names):,}: {shown}, ...")
            )
        pair = [str(name) for name in names]
        if positive is not None:
            chosen = _canonical(positive)
            if chosen not in pair:
                raise ValueError(f"positive is {positive!r}, but the label's classes are {pair}.")
            index = pair.index(chosen)
        else:
            numbers = parse_numbers(pa.array(pair))
            index = int(counts.argmin() if np.isnan(numbers).any() else numbers.argmax())
        return Label(column, negative=pair[1 - index], positive=pair[index])

    def encode(self, values: pa.ChunkedArray) -> NDArray[np.bool_]:
        _, classes = _classes(values)
        known = (classes == self.positive) | (classes == self.negative)
        if not known.all():
            raise ValueError(
                f"The label {self.column!r} has the value {str(classes[~known][0])!r}, but the "
                f"model knows only {self.negative!r} and {self.positive!r}."
            )
        return classes == self.positive


def _classes(values: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.object_]]:
    """The distinct spellings, and each row's class."""
    spellings = pc.unique(values)
    names = [_canonical(spelling) for spelling in spellings.to_pylist()]
    if set(names) == {"-1", "1"}:
        names = ["0" if name == "-1" else name for name in names]
    return spellings, np.array(names, object)[pc.index_in(values, spellings).to_numpy()]


def _canonical(spelling: str) -> str:
    return _SYNONYMS.get(spelling.casefold(), spelling.casefold().removeprefix("+"))
