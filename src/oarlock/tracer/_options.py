"""The tracer's options, which say what to record and of which tensors."""

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock._base.checks import check_choice, check_integer

MODES = ("nan-inf", "norm", "max-abs", "summary", "part-tensor", "full-tensor", "history")
STATISTICS = ("norm", "min", "max", "max-abs", "mean", "variance", "size", "sparsity")
#: The options that are regular expressions.
PATTERNS = ("include", "exclude", "include_primitives", "exclude_primitives")
MAX_LEVEL = 7


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `oarlock.tracer.trace`, which documents them. They are checked when made.

    Whether a pattern matches anything is known only once the function has been traced.
    """

    mode: str = "nan-inf"
    statistics: Sequence[str] | None = None
    threshold: float = 0.5
    per_shard: bool = False
    level: int = 3
    include: str | None = None
    exclude: str | None = None
    include_primitives: str | None = None
    exclude_primitives: str | None = None
    op_range: tuple[int, int] | None = None
    blame: bool = True

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, MODES)
        check_integer("level", self.level, 0, MAX_LEVEL)
        if self.statistics is not None:
            self._check_statistics(self.statistics)
        if not isinstance(self.threshold, numbers.Real) or not float(self.threshold) >= 0:
            raise ValueError(f"threshold must be a number of at least 0, got {self.threshold!r}.")
        for name in PATTERNS:
            _check_pattern(name, getattr(self, name))
        if self.op_range is not None:
            _check_op_range(self.op_range)

    @property
    def recorded_statistics(self) -> tuple[str, ...]:
        """The statistics that the mode takes. A mode that records elements takes none."""
        if self.mode == "summary":
            return tuple(dict.fromkeys(self.statistics or STATISTICS))
        if self.mode in ("part-tensor", "full-tensor"):
            return ()
        if self.mode == "history":
            return ("norm",)
        return (self.mode,)

    def _check_statistics(self, statistics: Sequence[str]) -> None:
        if isinstance(statistics, str) or not statistics:
            raise ValueError(f"statistics must be a list of some of {', '.join(STATISTICS)}.")
        for name in statistics:
            check_choice("A statistic", name, STATISTICS)
        if self.mode != "summary":
            raise ValueError(f'statistics needs mode="summary", but the mode is {self.mode!r}.')


def _check_op_range(op_range: object) -> None:
    if not isinstance(op_range, tuple | list) or len(op_range) != 2:
        raise TypeError(f"op_range must be (first, last), got {op_range!r}.")
    first = check_integer("op_range's first", op_range[0], 0)
    check_integer("op_range's last", op_range[1], first)


def _check_pattern(name: str, pattern: object) -> None:
    if pattern is None:
        return
    if not isinstance(pattern, str):
        raise TypeError(f'{name} must be a regular expression such as "a|b", got {pattern!r}.')
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{name} {pattern!r} is not a valid regular expression: {error}."
        ) from None
