"""Binary labels, however they are spelled."""

from collections import Counter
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
        classes, positions = _classes(values)
        counts: Counter[str] = Counter()
        for name, count in zip(classes, np.bincount(positions), strict=True):
            counts[name] += count
        if len(counts) != 2:
            shown = ", ".join(map(repr, pc.unique(values)[:5].to_pylist()))
            raise ValueError(
                f"The label {column!r} needs two classes, but it has "
                + (f"only one: {shown}." if len(counts) == 1 else f"{len(counts):,}: {shown}, ...")
            )
        pair = sorted(counts)
        if positive is not None:
            chosen = _canonical(positive)
            if chosen == "-1" and pair == ["0", "1"]:
                chosen = "0"
            if chosen not in pair:
                raise ValueError(f"positive is {positive!r}, but the label's classes are {pair}.")
            index = pair.index(chosen)
        else:
            numbers = parse_numbers(pa.array(pair))
            is_words = np.isnan(numbers).any()
            index = int(counts[pair[1]] < counts[pair[0]] if is_words else numbers.argmax())
        return Label(column, negative=pair[1 - index], positive=pair[index])

    def encode(self, values: pa.ChunkedArray) -> NDArray[np.bool_]:
        classes, positions = _classes(values)
        if others := set(classes) - {self.negative, self.positive}:
            raise ValueError(
                f"The label {self.column!r} has the value {min(others)!r}, but the model knows "
                f"only {self.negative!r} and {self.positive!r}."
            )
        return np.array([name == self.positive for name in classes])[positions]


def _classes(values: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32]]:
    """The class of each distinct spelling, and each row's position among those."""
    spellings = pc.unique(values)
    names = [_canonical(spelling) for spelling in spellings.to_pylist()]
    if set(names) == {"-1", "1"}:
        names = ["0" if name == "-1" else name for name in names]
    return names, pc.index_in(values, spellings).to_numpy()


def _canonical(spelling: str) -> str:
    return _SYNONYMS.get(spelling.casefold(), spelling.casefold().removeprefix("+"))
