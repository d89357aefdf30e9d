"""The diagnosis of a result that is not finite."""

import linecache
import math
from dataclasses import dataclass
from typing import Literal

from oarlock._base.checks import printable


@dataclass(frozen=True, kw_only=True)
class Operand:
    """An input of the operation that is blamed. `min` and `max` are of its finite elements."""

    shape: tuple[int, ...]
    dtype: str
    min: float | None
    max: float | None
    nans: int
    infs: int
    zeros: int

    def __str__(self) -> str:
        facts = [] if self.min is None else [f"from {self.min:.6g} to {self.max:.6g}"]
        facts = [f"{self.min:.6g}"] if facts and self.min == self.max else facts
        counts = {"NaN": self.nans, "infinite": self.infs, "zero": self.zeros * bool(self.shape)}
        facts += [f"{count:,} {what}" for what, count in counts.items() if count]
        return f"{self.dtype}{list(self.shape)}: {', '.join(facts) or 'empty'}"


@dataclass(frozen=True, kw_only=True)
class FirstBad:
    """The earliest NaN or infinity that causes a bad result. `str` of it explains it."""

    #: "made" by an operation; came in with an "argument", or with a row of a "table"; or is a
    #: "constant" of the program. "unknown" if a replay did not find it.
    kind: Literal["made", "argument", "table", "constant", "unknown"]
    #: The operation that made it, or else that first takes it.
    file: str = ""
    line: int = 0
    primitive: str = ""
    scope: str = ""
    #: Whether that operation is there only for a derivative.
    backward: bool = False
    #: From 0, or None if the tensor is not split.
    shard: int | None = None
    #: One for each enclosing loop, outermost first. A scan's is a position in its inputs.
    iterations: tuple[int, ...] = ()
    #: The argument that it came in with, such as "batch['price']".
    input: str | None = None
    #: NaN or an infinity, and its position: in a shard_map, within the shard.
    value: float | None = None
    index: tuple[int, ...] | None = None
    operands: tuple[Operand, ...] = ()
    #: For an infinity, "file:line" of the first NaN that reaches the result.
    first_nan: str | None = None
    #: The parts of the result that are not finite.
    results: tuple[str, ...] = ()

    @property
    def iteration(self) -> int | None:
        """Of the innermost loop."""
        return self.iterations[-1] if self.iterations else None

    def __str__(self) -> str:
        if self.kind == "unknown":
            return "The result is not finite, but a replay did not show why."
        what = "A NaN" if self.value is None or math.isnan(self.value) else f"{self.value:+}"
        what = "A NaN or an infinity" if self.value is None else what
        at = f" at index {list(self.index)}" if self.index else ""
        place = f"{self.primitive} at {self.file}:{self.line}" if self.file else self.primitive
        place = place or "the result"
        headline = {
            "made": f"{what} was made by {place}",
            "argument": f"{what} came in with {self.input}{at}. It is first used by {place}",
            "table": f"{what} was in a row of the table {self.input}, which is read by {place}",
            "constant": f"{what} is a constant of the program, which is used by {place}",
        }[self.kind]
        circumstances = [
            "backward pass" if self.backward else "forward pass",
            self.scope and f"scope {self.scope}",
            self.iterations and f"iteration {', '.join(map(str, self.iterations))}",
            self.shard is not None and f"shard {self.shard}",
            self.kind != "argument" and at.removeprefix(" at "),
        ]
        more = f" and {len(self.results) - 3} more" if len(self.results) > 3 else ""
        details = [
            (source := linecache.getline(self.file, self.line).strip()) and f"  {source}",
            "; ".join(filter(None, circumstances)),  # type: ignore[arg-type]
            *(f"input {i}: {operand}" for i, operand in enumerate(self.operands)),
            self.first_nan and f"the first NaN follows at {self.first_nan}",
            f"not finite: {', '.join(self.results[:3])}{more}",
        ]
        return "\n  ".join(map(printable, [headline, *filter(None, details)]))
