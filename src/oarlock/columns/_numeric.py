"""Columns of numbers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock._base.bags import places
from oarlock._base.checks import check_integer
from oarlock.columns import arrow
from oarlock.columns._categorical import ValueColumn


class Bucketized(ValueColumn):
    """How many of the rising `boundaries` are at most the number, in float32. NaN goes last.

    With a `width`, each cell is a vector of that length, and each component has ids of its own.
    """

    def __init__(self, key: str, boundaries: Iterable[float], *, width: int | None = None) -> None:
        given = np.array(list(boundaries), np.float64)
        if given.ndim != 1 or not len(given) or not (np.diff(given, prepend=-np.inf) > 0).all():
            raise ValueError(f"The boundaries of {key!r} must be one or more rising numbers.")
        self._boundaries = arrow.floats(key, pa.array(given))
        self._width = None if width is None else check_integer(f"{key!r}: width", width, 1)
        super().__init__(key, (len(given) + 1) * (width or 1))

    def _ids(self, values: pa.Array, lengths: Any) -> tuple[Any, Any]:
        ids = np.searchsorted(self._boundaries, arrow.floats(self.key, values), side="right")
        if self._width is not None:
            _check_width(self.key, lengths, self._width)
            ids += places(lengths) * (len(self._boundaries) + 1)
        return ids, None


class Numeric:
    """Numbers for a model's dense input. A missing cell gives `default`, or else is an error."""

    def __init__(
        self,
        key: str,
        *,
        width: int = 1,
        default: float | None = None,
        normalizer: Callable[[NDArray[np.float32]], Any] | None = None,
    ) -> None:
        arrow.check_key(key)
        self.key, self._width = key, check_integer(f"{key!r}: width", width, 1)
        self._default, self._normalizer = default, normalizer

    def encode(self, table: Any) -> NDArray[np.float32]:
        """Of shape [rows, width]."""
        values, lengths = arrow.present(table, self.key)
        _check_width(self.key, lengths, self._width)
        if self._default is None and not lengths.all():
            raise ValueError(
                f"Column {self.key!r} is missing in row {lengths.argmin()}. Give it a default."
            )
        numbers = np.full((len(lengths), self._width), self._default or 0, np.float32)
        numbers[lengths > 0] = arrow.floats(self.key, values).reshape(-1, self._width)
        return np.asarray(self._normalizer(numbers), np.float32) if self._normalizer else numbers


def _check_width(key: str, lengths: NDArray[np.int64], width: int) -> None:
    if len(odd := np.flatnonzero((lengths != 0) & (lengths != width))):
        raise ValueError(
            f"Column {key!r} has {lengths[odd[0]]} numbers in row {odd[0]}, and a width of {width}."
        )
