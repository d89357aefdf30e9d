"""Draws a statistic of each tensor at each step."""

import html
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._base import remote
from oarlock._base.checks import check_choice, printable
from oarlock.tracer._results import Trace

#: More steps than this share columns, each of which shows its worst.
MAX_COLUMNS = 128

_SHADES = "#f3f7fb #d9e6f3 #b8d2e9 #8fb9dc #639ccb #3f7db7 #245f9e #11417c #06264f".split()  # noqa: SIM905
_NOT_FINITE, _NOT_RUN = "#e4341f", "#c9c9c9"
_ROW, _TOP, _PLOT, _CHARACTER, _LONGEST_NAME = 14, 74, 640, 6.7, 60


def heat_map(
    traces: Iterable[Trace],
    path: str | os.PathLike[str] | None = None,
    statistic: str | None = None,
) -> str:
    """An SVG image of tensors by steps, which needs no other file. With `path`, it is saved too.

    A cell has the greatest magnitude of `statistic` among the shards. None is the mode's first.
    """
    heat = Heat(statistic)
    for trace in traces:
        heat.add(trace)
    return heat.draw(path)


class Heat:
    """Holds at most MAX_COLUMNS values of each tensor, however many steps there are."""

    def __init__(self, statistic: str | None = None) -> None:
        self._statistic = statistic
        #: -1 where a tensor did not run, and inf where it was not finite.
        self._rows: dict[str, NDArray[Any]] = {}
        self._first_steps: list[int] = []
        self._count, self._stride = 0, 1

    def add(self, trace: Trace) -> None:
        if self._count == MAX_COLUMNS * self._stride:
            self._stride, self._first_steps = 2 * self._stride, self._first_steps[::2]
            for row in self._rows.values():
                row[:] = np.pad(row.reshape(-1, 2).max(1), (0, len(row) // 2), constant_values=-1)
        column, offset = divmod(self._count, self._stride)
        self._first_steps += [] if offset else [trace.step]
        self._count += 1
        for name, stats in trace.stats.items():
            self._statistic = self._statistic or next(iter(stats))
            check_choice("statistic", self._statistic, stats)
            value = float(np.abs(stats[self._statistic]).max())
            is_bad = np.isnan(value) or (self._statistic == "nan-inf" and value)
            if name not in self._rows:
                self._rows[name] = np.full(MAX_COLUMNS, -1.0)
            self._rows[name][column] = max(self._rows[name][column], np.inf if is_bad else value)

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        if self.is_empty:
            raise ValueError('A heat map needs traces with statistics, as from mode="norm".')
        values = np.array(list(self._rows.values()))[:, : len(self._first_steps)]
        colours, legend = _coloured(values)
        left = 14 + round(_CHARACTER * min(max(map(len, self._rows)), _LONGEST_NAME))
        width, height = left + _PLOT + 24, _TOP + _ROW * len(values) + 10
        cell = _PLOT / values.shape[1]
        every = -(-values.shape[1] // 10)
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
            f'width="{width}" height="{height}" font-family="monospace" font-size="11" role="img">',
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            _text(left, 18, f"{self._statistic} of each tensor, by step", 'font-weight="bold"'),
            *_legend(left, legend),
            *(
                _text(left + i * cell, _TOP - 5, str(s))
                for i, s in [*enumerate(self._first_steps)][::every]
            ),
        ]
        for i, (name, row) in enumerate(zip(self._rows, colours, strict=True)):
            top = _TOP + i * _ROW
            short = name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
            parts += [f"<g><title>{_escaped(name)}</title>"]
            parts += [_text(left - 6, top + 10, short, 'text-anchor="end"')]
            starts = np.flatnonzero(np.append(True, row[1:] != row[:-1]))
            for start, length in zip(starts, np.diff(starts, append=len(row)), strict=True):
                parts.append(_box(left + start * cell, top, length * cell, row[start]))
            parts.append("</g>")
        image = "\n".join([*parts, "</svg>\n"])
        if path is not None:
            remote.write(path, image.encode())
        return image


def _coloured(values: NDArray[Any]) -> tuple[NDArray[Any], list[tuple[str, str]]]:
    """Each cell's colour, on a logarithmic scale; and the legend's colours and labels."""
    positive = values[(values > 0) & (values < np.inf)]
    bounds = np.zeros(1)
    if positive.size:
        # A few outliers must not flatten the rest, so the ends of the scale are open.
        low, high = np.quantile(positive, [0.02, 0.98])
        bounds = np.append(0, np.unique(np.geomspace(low, high, len(_SHADES) - 1)))
    shades = np.array(_SHADES)[np.searchsorted(bounds, values, "right") - 1]
    colours = np.where(values == np.inf, _NOT_FINITE, np.where(values < 0, _NOT_RUN, shades))
    legend = [(shade, f"{bound:.2g}") for shade, bound in zip(_SHADES, bounds, strict=False)]
    return colours, [*legend, (_NOT_FINITE, "nan/inf"), (_NOT_RUN, "not run")]


def _legend(left: int, entries: list[tuple[str, str]]) -> Iterator[str]:
    width = _PLOT // (len(_SHADES) + 2)
    for i, (colour, label) in enumerate(entries):
        yield _box(left + i * width, 26, width - 2, colour)
        yield _text(left + i * width, 50, label)


def _box(x: float, y: int, width: float, colour: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW - 1}" fill="{colour}" '
        'shape-rendering="crispEdges"/>'
    )


def _text(x: float, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
