"""The diagnosis of a result that is not finite, as data and as text."""

import linecache
import math
from dataclasses import dataclass
from typing import Literal

from oarlock._base.checks import printable

#: The text names this many of the results that are not finite, and counts the rest.
_RESULTS_SHOWN = 3


@dataclass(frozen=True, kw_only=True)
class Operand:
    """A summary of one input of the operation that is blamed.

    Attributes:
        shape: Its shape.
        dtype: The name of its element type.
        min: Its least finite element, or None if it has none.
        max: Its greatest finite element, or None if it has none.
        nans: How many of its elements are NaN.
        infs: How many are infinite.
        zeros: How many are zero.
    """

    shape: tuple[int, ...]
    dtype: str
    min: float | None
    max: float | None
    nans: int
    infs: int
    zeros: int

    def __str__(self) -> str:
        facts = []
        if self.min is not None and self.min == self.max:
            facts.append(f"{self.min:.6g}")
        elif self.min is not None:
            facts.append(f"from {self.min:.6g} to {self.max:.6g}")
        if self.nans:
            facts.append(f"{self.nans:,} NaN")
        if self.infs:
            facts.append(f"{self.infs:,} infinite")
        # A scalar's value has been shown already.
        if self.zeros and self.shape:
            facts.append(f"{self.zeros:,} zero")
        return f"{self.dtype}{list(self.shape)}: {', '.join(facts) or 'empty'}"


@dataclass(frozen=True, kw_only=True)
class FirstBad:
    """The earliest NaN or infinity that reaches a function's result. Print it for an explanation.

    Attributes:
        kind: "made" if an operation made it, "argument" or "table" if it came in with an argument
            or with a table's row, and "constant" if it is a constant of the program. It is
            "unknown" if the replay failed or did not find it, and then no other field is set.
        file: The source file of the operation that made it, or else of the first that takes it.
        line: The line in that file. It is the innermost line of your own, not one of a library.
        primitive: The name of that operation's primitive, such as "div".
        scope: That operation's names from `jax.named_scope`, joined by slashes.
        backward: Whether that operation is there only for a derivative.
        shard: The shard's number from 0, or None if the tensor is not split.
        iterations: The iteration of each enclosing loop from 0, outermost first. A scan's is a
            position in its inputs, even if it runs in reverse.
        input: The argument or the table that it came in with, such as "batch['price']".
        value: The NaN or the infinity itself, or None if it is not known which.
        index: Its position in its tensor, if known. In a shard_map it is within the shard.
        operands: The shape, dtype, finite range, and counts of NaNs, infinities and zeros of each
            numeric input of the operation that made it.
        first_nan: For an infinity, the "file:line" of the first NaN that reaches the result.
        results: The parts of the result that are not finite, such as "result[0]".

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> _, trace = ol.tracer.trace(lambda x: jnp.log(x).sum())(jnp.array([1.0, -2.0]))
        >>> bad = trace.first_bad
        >>> bad.kind, bad.primitive, bad.index
        ('made', 'log', (1,))
        >>> print(bad.operands[0])
        float32[2]: from -2 to 1
    """

    kind: Literal["made", "argument", "table", "constant", "unknown"]
    file: str = ""
    line: int = 0
    primitive: str = ""
    scope: str = ""
    backward: bool = False
    shard: int | None = None
    iterations: tuple[int, ...] = ()
    input: str | None = None
    value: float | None = None
    index: tuple[int, ...] | None = None
    operands: tuple[Operand, ...] = ()
    first_nan: str | None = None
    results: tuple[str, ...] = ()

    @property
    def iteration(self) -> int | None:
        """The iteration of the innermost enclosing loop, or None outside all loops."""
        return self.iterations[-1] if self.iterations else None

    def __str__(self) -> str:
        if self.kind == "unknown":
            return "The result is not finite, but a replay did not show why."
        lines = [self._headline()]
        source = linecache.getline(self.file, self.line).strip()
        if source:
            lines.append(f"  {source}")
        lines.append(self._circumstances())
        lines += [f"input {i}: {operand}" for i, operand in enumerate(self.operands)]
        if self.first_nan:
            lines.append(f"the first NaN follows at {self.first_nan}")
        results = ", ".join(self.results[:_RESULTS_SHOWN])
        if len(self.results) > _RESULTS_SHOWN:
            results += f" and {len(self.results) - _RESULTS_SHOWN} more"
        lines.append(f"not finite: {results}")
        return "\n  ".join(map(printable, lines))

    def _headline(self) -> str:
        if self.value is None:
            what = "A NaN or an infinity"
        elif math.isnan(self.value):
            what = "A NaN"
        else:
            what = f"{self.value:+}"
        if self.file:
            place = f"{self.primitive} at {self.file}:{self.line}"
        else:
            place = self.primitive or "the result"
        at = f" at index {list(self.index)}" if self.index else ""
        return {
            "made": f"{what} was made by {place}",
            "argument": f"{what} came in with {self.input}{at}. It is first used by {place}",
            "table": f"{what} was in a row of the table {self.input}, which is read by {place}",
            "constant": f"{what} is a constant of the program, which is used by {place}",
        }[self.kind]

    def _circumstances(self) -> str:
        parts = ["backward pass" if self.backward else "forward pass"]
        if self.scope:
            parts.append(f"scope {self.scope}")
        if self.iterations:
            parts.append(f"iteration {', '.join(map(str, self.iterations))}")
        if self.shard is not None:
            parts.append(f"shard {self.shard}")
        # An argument's index is in the headline.
        if self.index and self.kind != "argument":
            parts.append(f"index {list(self.index)}")
        return "; ".join(parts)
