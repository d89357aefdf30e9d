"""What one call of a traced function has recorded, as data, as text and as JSON."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._base.checks import printable
from oarlock.tracer._first_bad import FirstBad
from oarlock.tracer._selection import Tensor

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Tensors are listed by name, in program order. One that did not run is left out."""

    mode: str
    #: Counts the traced function's calls, from 0.
    step: int
    first_bad: FirstBad | None
    #: By tensor and statistic, a number; with `per_shard`, an array of them.
    stats: dict[str, dict[str, Any]] = field(repr=False)
    #: In "part-tensor" and "full-tensor", with a first axis for each enclosing scan or shard_map.
    values: dict[str, NDArray[Any]] = field(repr=False)
    #: In "history", the old and the new norm of what has moved since the last call.
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict, repr=False)
    #: All of the program's, traced or not.
    tensors: tuple[Tensor, ...] = field(repr=False)
    #: The operations that ran whole, because they could not be entered.
    untraced: tuple[str, ...] = ()

    def table(self) -> str:
        """For a terminal. "nan-inf" lists only what is not finite, and "history" what has moved."""
        places = {tensor.name: _place(tensor) for tensor in self.tensors}
        count = f"{len(self.stats) + len(self.values):,} tensors"
        rows: Mapping[str, Mapping[str, Any]] = self.stats
        if self.mode == "nan-inf":
            rows = {name: row for name, row in rows.items() if np.any(row["nan-inf"])}
            count = f"{len(rows):,} of {count} have a NaN or an infinity"
        elif self.mode == "history":
            rows = {k: {"old": a, "new": b, "change": b - a} for k, (a, b) in self.changes.items()}
            count = f"{len(rows):,} of {count} have moved"
        lines = [f"Step {self.step}: {count}"]
        if rows:
            body = ([name, places[name], *map(_text, row.values())] for name, row in rows.items())
            lines += _aligned([["tensor", "line", *next(iter(rows.values()))], *body])
        for name, array in self.values.items():
            lines += [printable(f"{name}  {places[name]}"), np.array2string(array)]
        return "\n".join([*lines, *([str(self.first_bad)] if self.first_bad else [])])

    def report(self) -> str:
        """Every tensor, and why it was or was not traced."""
        rows = (
            [
                *(str(t.op), t.name, f"{t.dtype}{list(t.shape)}", _place(t)),
                *("yes" if t.is_traced else "no", t.reason, " ".join(map(str, t.consumers))),
            ]
            for t in self.tensors
        )
        lines = _aligned([["op", "tensor", "type", "line", "traced", "why", "used by"], *rows])
        return "\n".join([*lines, *(printable(f"Not entered: {op}") for op in self.untraced)])

    def to_json(self, *, tensors: bool = True) -> str:
        """One line. JSON has no NaN or infinity, so those are "nan", "inf" and "-inf"."""
        fields = {k: v for k, v in vars(self).items() if tensors or k != "tensors"}
        return json.dumps({"format_version": FORMAT_VERSION} | _plain(fields), allow_nan=False)

    def __str__(self) -> str:
        return self.table()


def changes_between(
    before: Mapping[str, Any], after: Mapping[str, Any], threshold: float
) -> dict[str, tuple[Any, Any]]:
    pairs = {k: (before[k]["norm"], row["norm"]) for k, row in after.items() if k in before}
    return {
        name: (old, new)
        for name, (old, new) in pairs.items()
        if np.shape(old) == np.shape(new) and not np.allclose(old, new, 0, threshold, True)
    }


def _place(tensor: Tensor) -> str:
    return tensor.file and f"{os.path.basename(tensor.file)}:{tensor.line}"


def _text(numbers: Any) -> str:
    return " ".join(
        f"{x:.5g}" if isinstance(x, float) else str(x) for x in np.ravel(numbers).tolist()
    )


def _aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _plain(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        return _plain(vars(x))
    if isinstance(x, np.ndarray | np.generic):
        return _plain(x.tolist())
    if isinstance(x, dict):
        return {key: _plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(_plain, x))
    return (
        str(x) if isinstance(x, complex) or (isinstance(x, float) and not math.isfinite(x)) else x
    )
