"""What one call of a traced function has recorded, as data, as text and as JSON."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from oarlock._base.checks import printable
from oarlock._base.types import HostArray, Json
from oarlock.tracer._first_bad import FirstBad
from oarlock.tracer._tensors import Tensor

#: The version of the JSON form.
FORMAT_VERSION = 1

#: One tensor's statistics by name. Each is a Python number, or with `per_shard` a NumPy array.
Statistics: TypeAlias = dict[str, Any]
#: A tensor's old and new norm.
Change: TypeAlias = tuple[float | HostArray, float | HostArray]


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """What one call of a traced function has recorded. Print it for a table.

    The dicts have tensors' names as keys, in program order. A tensor that did not run, as in a
    branch that was not taken, is left out.

    Attributes:
        mode: The mode that it was recorded in.
        step: The number of the call, from 0.
        first_bad: The earliest NaN or infinity that reaches the result. It is None if the result is
            finite, or with `blame=False`.
        stats: `stats[name][statistic]` is a number, or with `per_shard` an array of shape [shards].
        values: In the modes "part-tensor" and "full-tensor", each tensor's elements. Every
            enclosing scan or shard_map adds a leading axis.
        changes: In the mode "history", the old and the new norm of each tensor whose norm has moved
            by more than `threshold` since the last call.
        tensors: All of the program's tensors, traced or not.
        untraced: A line for each operation that ran whole, because the tracer could not step
            into it.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> _, trace = ol.tracer.trace(lambda x: x * x, "full-tensor")(jnp.array([2.0, 3.0]))
        >>> {name: array.tolist() for name, array in trace.values.items()}
        {'x': [2.0, 3.0], 'mul.1': [4.0, 9.0]}
    """

    mode: str
    step: int
    first_bad: FirstBad | None
    stats: dict[str, Statistics] = field(repr=False)
    values: dict[str, HostArray] = field(repr=False)
    changes: dict[str, Change] = field(default_factory=dict, repr=False)
    tensors: tuple[Tensor, ...] = field(repr=False)
    untraced: tuple[str, ...] = ()

    def table(self) -> str:
        """Returns the recorded numbers as text for a terminal, followed by any diagnosis.

        The mode "nan-inf" lists only the tensors that are not finite, and "history" only those that
        have moved.
        """
        locations = {tensor.name: _location(tensor) for tensor in self.tensors}
        heading, rows = self._heading_and_rows()
        lines = [f"Step {self.step}: {heading}"]
        if rows:
            column_names = next(iter(rows.values())).keys()
            cells = [["tensor", "line", *column_names]]
            for name, row in rows.items():
                cells.append([name, locations[name], *map(_format_numbers, row.values())])
            lines += _align_columns(cells)
        for name, array in self.values.items():
            lines += [printable(f"{name}  {locations[name]}"), np.array2string(array)]
        if self.first_bad is not None:
            lines.append(str(self.first_bad))
        return "\n".join(lines)

    def report(self) -> str:
        """Returns a table of every tensor's type, line and users, and why it is traced or not."""
        cells = [["op", "tensor", "type", "line", "traced", "why", "used by"]]
        for tensor in self.tensors:
            cells.append(
                [
                    str(tensor.op),
                    tensor.name,
                    f"{tensor.dtype}{list(tensor.shape)}",
                    _location(tensor),
                    "yes" if tensor.is_traced else "no",
                    tensor.reason,
                    " ".join(map(str, tensor.consumers)),
                ]
            )
        untraced = [printable(f"Not entered: {op}") for op in self.untraced]
        return "\n".join([*_align_columns(cells), *untraced])

    def to_json(self, *, tensors: bool = True) -> str:
        """Returns the trace as one line of JSON, with its attributes and a "format_version".

        JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf".

        Args:
            tensors: Whether to include the list of all tensors, which is long and rarely changes.
        """
        fields = dict(vars(self))
        if not tensors:
            del fields["tensors"]
        return json.dumps({"format_version": FORMAT_VERSION} | _as_json(fields), allow_nan=False)

    def __str__(self) -> str:
        return self.table()

    def _heading_and_rows(self) -> tuple[str, Mapping[str, Statistics]]:
        total = f"{len(self.stats) + len(self.values):,} tensors"
        if self.mode == "nan-inf":
            rows = {name: row for name, row in self.stats.items() if np.any(row["nan-inf"])}
            return f"{len(rows):,} of {total} have a NaN or an infinity", rows
        if self.mode == "history":
            rows = {
                name: {"old": old, "new": new, "change": new - old}
                for name, (old, new) in self.changes.items()
            }
            return f"{len(rows):,} of {total} have moved", rows
        return total, self.stats


def changes_between(
    before: Mapping[str, Statistics], after: Mapping[str, Statistics], threshold: float
) -> dict[str, Change]:
    """Returns the old and the new norm of each tensor whose norm moved by more than `threshold`."""
    changes = {}
    for name, statistics in after.items():
        if name not in before:
            continue
        old = before[name]["norm"]
        new = statistics["norm"]
        # Norms by shard cannot be compared once the number of shards has changed.
        if np.shape(old) != np.shape(new):
            continue
        if not np.allclose(old, new, rtol=0, atol=threshold, equal_nan=True):
            changes[name] = old, new
    return changes


def _location(tensor: Tensor) -> str:
    return f"{os.path.basename(tensor.file)}:{tensor.line}" if tensor.file else ""


def _format_numbers(numbers: ArrayLike) -> str:
    return " ".join(
        f"{x:.5g}" if isinstance(x, float) else str(x) for x in np.ravel(numbers).tolist()
    )


def _align_columns(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _as_json(value: object) -> Json:
    """Converts dataclasses and arrays to dicts and lists, and numbers that JSON lacks to text."""
    if dataclasses.is_dataclass(value):
        return _as_json(vars(value))
    if isinstance(value, np.ndarray | np.generic):
        return _as_json(value.tolist())
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
