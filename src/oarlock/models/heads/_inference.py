"""Works out the task from the values of a label, and fits its head."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from oarlock._base.options import option
from oarlock.data.cells import Cells
from oarlock.data.spelling import tidy_value
from oarlock.models.heads._binary import BinaryHead, normalize_class
from oarlock.models.heads._head import ClassValue, Head
from oarlock.models.heads._multiclass import MulticlassHead, list_briefly
from oarlock.models.heads._regression import RegressionHead

_MAX_CLASSES = 256
#: Counting stops at this many spellings, which leaves room for several of each class.
_MAX_SPELLINGS = 4 * _MAX_CLASSES
#: Integers with more values than this are taken for a quantity.
_MAX_INTEGER_CLASSES = 20


def infer_head(
    column: str,
    read_column: Callable[[], Iterable[Cells]],
    task: str | None,
    positive: str | None,
    is_text: bool = False,
) -> Head:
    """Fits the head for a label.

    Args:
        column: The name of the label's column.
        read_column: Yields that column a chunk at a time, each time that it is called.
        task: The task that the user has asked for, or None to work it out.
        positive: The positive class that the user has named, if any.
        is_text: Whether the data's format has the label as text, whatever it looks like.

    Raises:
        ValueError: If the values do not suit the task, or leave doubt about it.
    """
    counts = _count_values(read_column())
    binary_counts = _merge(counts, normalize_class)
    if len(binary_counts if task in (None, "binary") else counts) == 1:
        raise ValueError(
            f"The label {column!r} needs two or more values, but has only one: {_show(counts)}."
        )
    if task == "binary" or (task is None and (len(binary_counts) == 2 or positive is not None)):
        return _fit_binary(column, counts, positive, is_text)
    if task == "regression" or (task is None and _looks_like_quantity(counts)):
        return RegressionHead.fit(
            column, lambda: ((cells, np.ones(len(cells))) for cells in read_column())
        )
    names = _class_names(column, counts, is_asked_for=task is not None)
    return MulticlassHead(column, names, _in_data_type(names, is_text))


def _count_values(column: Iterable[Cells]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for cells in column:
        for value, count in zip(cells.to_list(), cells.counts.tolist(), strict=True):
            if count and value is not None and (value in counts or len(counts) <= _MAX_SPELLINGS):
                counts[value] += count
    return counts


def _looks_like_quantity(counts: Counter[str]) -> bool:
    numbers = Cells.from_list(list(counts)).numbers
    is_number = np.isfinite(numbers)
    has_fractions = (numbers[is_number] % 1).any()
    return bool(is_number.mean() > 0.5 and (has_fractions or len(counts) > _MAX_INTEGER_CLASSES))


def _fit_binary(
    column: str, counts: Counter[str], positive: str | None, is_text: bool
) -> BinaryHead:
    class_counts = _merge(counts, normalize_class)
    if len(class_counts) != 2:
        raise ValueError(
            f"The label {column!r} needs two classes, but it has {len(class_counts):,}: "
            f"{_show(counts)}."
        )
    head = BinaryHead(column, *_order_classes(class_counts, positive))
    # The commonest spelling of each class names it.
    spellings = [value for value, _ in counts.most_common()]
    classes = head.encode(Cells.from_list(spellings)).tolist()
    names = [spellings[classes.index(number)] for number in (0, 1)]
    return dataclasses.replace(head, classes=_in_data_type(names, is_text))


def _order_classes(counts: Mapping[str, int], positive: str | None) -> tuple[str, str]:
    """Returns the negative and the positive class.

    Unless the user has named it, the positive class is the larger number or the rarer word.
    """
    if counts.keys() == {"-1", "1"}:
        counts = {"0": counts["-1"], "1": counts["1"]}
    first, second = pair = sorted(counts)
    if positive is not None:
        chosen = normalize_class(positive)
        if chosen == "-1" and pair == ["0", "1"]:
            chosen = "0"
        if chosen not in pair:
            raise ValueError(f"positive is {positive!r}, but the label's classes are {pair}.")
        is_second_positive = chosen == second
    else:
        numbers = Cells.from_list(pair).numbers
        if np.isnan(numbers).any():
            is_second_positive = counts[second] < counts[first]
        else:
            is_second_positive = numbers[1] > numbers[0]
    return (first, second) if is_second_positive else (second, first)


def _class_names(column: str, counts: Counter[str], is_asked_for: bool) -> list[str]:
    """Returns the sorted names of several classes."""
    class_counts = _merge(counts, str.casefold)
    if len(class_counts) > _MAX_CLASSES:
        raise ValueError(
            f"The label {column!r} has more classes than the limit of {_MAX_CLASSES}: "
            f"{_show(counts)}. Merge the rare ones."
        )
    # A slip, or a header amid the rows, must not turn two classes into three.
    rarest = min(class_counts, key=class_counts.__getitem__)
    total = class_counts.total()
    beyond_two = total - sum(count for _, count in class_counts.most_common(2))
    if not is_asked_for and (class_counts[rarest] == 1 or beyond_two < total / 1000):
        raise ValueError(
            f"The label {column!r} would need two classes, but it has {len(class_counts)}: "
            f"{_show(counts)}. {rarest[:40]!r} is in only {class_counts[rarest]:,} of its rows. "
            f"Correct it, or say {option('task', 'multiclass')} or {option('task', 'regression')}."
        )
    # The commonest spelling of each class comes last, and so names it.
    names = list({name.casefold(): name for name, _ in reversed(counts.most_common())}.values())
    numbers = Cells.from_list(names).numbers
    order = np.argsort(names if np.isnan(numbers).any() else numbers)
    return [names[position] for position in order]


def _in_data_type(names: list[str], is_text: bool) -> list[ClassValue]:
    """Converts the names to booleans or numbers, if all are exactly how those are written."""
    if is_text:
        return list(names)
    if set(names) == {"true", "false"}:
        return [name == "true" for name in names]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in names):
        return [int(name) for name in names]
    numbers = Cells.from_list(names).numbers.tolist()
    return numbers if list(map(tidy_value, numbers)) == names else list(names)


def _merge(counts: Mapping[str, int], normalize: Callable[[str], str]) -> Counter[str]:
    merged: Counter[str] = Counter()
    for value, count in counts.items():
        merged[normalize(value)] += count
    return merged


def _show(values: Iterable[str]) -> str:
    return list_briefly([repr(value[:40]) for value in values])
