"""What is predicted: one of two classes, one of several, or a quantity."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock.data._cells import Cells
from oarlock.data._spelling import tidy_value

Task: TypeAlias = Literal["binary", "multiclass", "regression"]
Class: TypeAlias = bool | int | float | str

MAX_CLASSES = 256
#: Integers with more values than this are taken for a quantity.
_INTEGER_CLASSES = 20
_SYNONYMS = dict.fromkeys(["true", "t", "yes", "y"], "1") | dict.fromkeys(
    ["false", "f", "no", "n"], "0"
)


@dataclass(frozen=True)
class Binary:
    column: str
    negative: str
    positive: str
    #: The two as the data has them. Format versions 1 and 2 have none.
    classes: list[Class] | None = None
    task: Literal["binary"] = "binary"

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, cells: Cells) -> NDArray[np.float32]:
        known = {self.negative: 0, self.positive: 1}
        if known.keys() == {"0", "1"}:
            known["-1"] = known["0"]
        return _encoded(self.column, cells, known, _truth)


@dataclass(frozen=True)
class Classes:
    column: str
    names: list[str]
    #: As for `Binary`.
    classes: list[Class] | None = None
    task: Literal["multiclass"] = "multiclass"

    @property
    def outputs(self) -> int:
        return len(self.names)

    def encode(self, cells: Cells) -> NDArray[np.float32]:
        known = {name.casefold(): number for number, name in enumerate(self.names)}
        return _encoded(self.column, cells, known, str.casefold)


@dataclass(frozen=True)
class Quantity:
    """Encoded as `(value - mean) / unit`."""

    column: str
    mean: float
    unit: float
    task: Literal["regression"] = "regression"

    @staticmethod
    def fit(
        column: str,
        read: Callable[[], Iterable[tuple[Cells, NDArray[Any]]]],
        unit_if_constant: float = 0,
    ) -> "Quantity":
        """`read` gives the labels a part at a time, with their weights."""

        def mean(function: Callable[[Any], Any]) -> float:
            parts = [(function(_numbers(column, cells)) @ own, own.sum()) for cells, own in read()]
            return math.fsum(total for total, _ in parts) / math.fsum(own for _, own in parts)

        with np.errstate(over="ignore"):
            centre = mean(np.asarray)
            deviation = mean(lambda numbers: (numbers - centre) ** 2) ** 0.5
        if deviation <= abs(centre) * 1e-14:
            deviation = 2 * unit_if_constant
        if not 0 < deviation < math.inf:
            raise ValueError(f"The label {column!r} has a deviation of {deviation}. Rescale it.")
        # With half a deviation as the unit, it varies about as much as logits do, and their
        # settings fit. Rounding hides the order of the sums, which depends on the files.
        digits = 4 - math.floor(math.log10(deviation))
        return Quantity(column, round(centre, digits), round(deviation / 2, digits))

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, cells: Cells) -> NDArray[np.float32]:
        return ((_numbers(self.column, cells) - self.mean) / self.unit).astype(np.float32)

    def decode(self, encoded: NDArray[Any]) -> NDArray[np.float64]:
        return encoded.astype(np.float64) * self.unit + self.mean


Label: TypeAlias = Binary | Classes | Quantity


def infer_label(
    column: str,
    read: Callable[[], Iterable[Cells]],
    task: Task | None,
    positive: str | None,
    is_text: bool = False,
) -> Label:
    """`is_text` says that the data's format has the label as text, whatever it looks like."""
    counts: collections.Counter[str] = collections.Counter()
    for cells in read():
        for value, count in zip(cells.to_list(), cells.counts.tolist(), strict=True):
            if count and value is not None and (value in counts or len(counts) <= 4 * MAX_CLASSES):
                counts[value] += count
    shown = ", ".join(repr(value[:40]) for value in list(counts)[:5]) + ", ..." * (len(counts) > 5)
    pair = _merged(counts, _truth)
    if len(pair if task in (None, "binary") else counts) == 1:
        raise ValueError(
            f"The label {column!r} needs two or more values, but has only one: {shown}."
        )
    if task == "binary" or (task is None and (len(pair) == 2 or positive is not None)):
        if len(pair) != 2:
            raise ValueError(
                f"The label {column!r} needs two classes, but it has {len(pair):,}: {shown}."
            )
        binary = _binary(column, pair, positive)
        usual = [value for value, _ in counts.most_common()]
        classes = binary.encode(Cells.listed(usual)).tolist()
        names = [usual[classes.index(number)] for number in (0, 1)]
        return dataclasses.replace(binary, classes=_in_own_type(names, is_text))
    numbers = Cells.listed(list(counts)).numbers
    is_numeric = np.isfinite(numbers).mean() > 0.5
    has_fractions = bool((numbers[np.isfinite(numbers)] % 1).any())
    if task == "regression" or (
        task is None and is_numeric and (has_fractions or len(counts) > _INTEGER_CLASSES)
    ):
        return Quantity.fit(column, lambda: ((cells, np.ones(len(cells))) for cells in read()))
    names = _class_names(column, counts, shown, is_asked=task is not None)
    return Classes(column, names, _in_own_type(names, is_text))


def classes_of(label: Label) -> list[Class]:
    """In the order of a model's probabilities. A quantity has none."""
    if isinstance(label, Quantity):
        return []
    names = label.names if isinstance(label, Classes) else [label.negative, label.positive]
    return list(label.classes or names)


def _in_own_type(names: list[str], is_text: bool) -> list[Class]:
    """Booleans or numbers, if all the names are exactly how those are written."""
    if is_text:
        return list(names)
    if set(names) == {"true", "false"}:
        return [name == "true" for name in names]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in names):
        return [int(name) for name in names]
    numbers = Cells.listed(names).numbers.tolist()
    return numbers if list(map(tidy_value, numbers)) == names else list(names)


def _binary(column: str, counts: Mapping[str, int], positive: str | None) -> Binary:
    """Unless `positive` is given, it is true, or the larger number, or the rarer word."""
    if counts.keys() == {"-1", "1"}:
        counts = {"0": counts["-1"], "1": counts["1"]}
    pair = sorted(counts)
    if positive is not None:
        chosen = "0" if _truth(positive) == "-1" and pair == ["0", "1"] else _truth(positive)
        if chosen not in pair:
            raise ValueError(f"positive is {positive!r}, but the label's classes are {pair}.")
        index = pair.index(chosen)
    else:
        numbers = Cells.listed(pair).numbers
        is_words = np.isnan(numbers).any()
        index = int(counts[pair[1]] < counts[pair[0]] if is_words else numbers.argmax())
    return Binary(column, negative=pair[1 - index], positive=pair[index])


def _class_names(
    column: str, counts: collections.Counter[str], shown: str, is_asked: bool
) -> list[str]:
    merged = _merged(counts, str.casefold)
    if len(merged) > MAX_CLASSES:
        raise ValueError(
            f"The label {column!r} has more classes than the limit of {MAX_CLASSES}: {shown}. "
            "Merge the rare ones."
        )
    # A slip, or a header amid the rows, must not turn two classes into three.
    rarest = min(merged, key=merged.__getitem__)
    others = merged.total() - sum(count for _, count in merged.most_common(2))
    if not is_asked and (merged[rarest] == 1 or others < merged.total() / 1000):
        raise ValueError(
            f"The label {column!r} would need two classes, but it has {len(merged)}: {shown}. "
            f"{rarest[:40]!r} is in only {merged[rarest]:,} of its rows. Correct it, or say "
            "--task multiclass or --task regression."
        )
    # The commonest spelling names its class.
    names = list({name.casefold(): name for name, _ in counts.most_common()[::-1]}.values())
    numbers = Cells.listed(names).numbers
    order = np.argsort(names if np.isnan(numbers).any() else numbers)
    return [names[i] for i in order]


def _numbers(column: str, cells: Cells) -> NDArray[np.float64]:
    if cells.count(is_word := np.isnan(cells.numbers)):
        raise ValueError(
            f"The label {column!r} is a quantity, but has the value "
            f"{cells.first(is_word)[1][:40]!r}. Correct it."
        )
    return cells.numbers[cells.codes]


def _encoded(
    column: str, cells: Cells, known: Mapping[str, int], spelled: Callable[[str], str]
) -> NDArray[np.float32]:
    classes = np.array([known.get(spelled(v or ""), -1) for v in cells.to_list()], np.float32)
    if cells.count(classes < 0):
        raise ValueError(
            f"The label {column!r} has the value {cells.first(classes < 0)[1][:40]!r}, but the "
            f"model knows only {', '.join(map(repr, list(known)[:10]))}."
        )
    return classes[cells.codes]


def _merged(counts: Mapping[str, int], spelled: Callable[[str], str]) -> collections.Counter[str]:
    merged: collections.Counter[str] = collections.Counter()
    for value, count in counts.items():
        merged[spelled(value)] += count
    return merged


def _truth(spelling: str) -> str:
    return _SYNONYMS.get(spelling.casefold(), spelling.casefold().removeprefix("+"))
