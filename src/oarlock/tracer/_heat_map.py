"""Draws one statistic as an SVG heat map, with a row for each tensor and a column for each step."""

import html
import math
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock._base import remote
from oarlock._base.checks import check_choice, printable
from oarlock.tracer._trace import Trace

#: With more steps than this, several share a column, which shows the worst of them.
MAX_COLUMNS = 128

# A cell holds a magnitude, or one of these two. So the worse of two cells is the greater.
_NOT_RUN = -1.0
_NOT_FINITE = np.inf

_SHADES = "#f3f7fb #d9e6f3 #b8d2e9 #8fb9dc #639ccb #3f7db7 #245f9e #11417c #06264f".split()  # noqa: SIM905
_NOT_FINITE_COLOUR = "#e4341f"
_NOT_RUN_COLOUR = "#c9c9c9"

# The layout, in pixels.
_ROW_HEIGHT = 14
_HEADER_HEIGHT = 74
_PLOT_WIDTH = 640
_CHARACTER_WIDTH = 6.7

_MAX_NAME_LENGTH = 60
_MAX_STEP_LABELS = 10


def heat_map(
    traces: Iterable[Trace],
    path: str | os.PathLike[str] | None = None,
    statistic: str | None = None,
) -> str:
    """Draws a statistic of each tensor at each step, on a logarithmic scale.

    A cell shows the greatest magnitude among the shards, and is red if that is not finite. Past 128
    steps, a column shows the worst of several.

    Args:
        traces: The traces in the order of their steps, from a mode that takes statistics.
        path: A file or an object store's URL to save the image in, or None to save nothing.
        statistic: The statistic to show, or None for the first that the traces have.

    Returns:
        The text of an SVG image, which needs no other file.

    Raises:
        ValueError: If the traces have no statistics, or do not have this one.

    Example:
        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> traced = ol.tracer.trace(jnp.tanh, "norm")
        >>> traces = [traced(jnp.full(3, x))[1] for x in (0.5, 2.0)]
        >>> image = ol.tracer.heat_map(traces, "norms.svg")
        >>> "norm of each tensor, by step" in image
        True
    """
    accumulated = HeatMap(statistic)
    for trace in traces:
        accumulated.add(trace)
    return accumulated.draw(path)


class _Swatch(NamedTuple):
    """An entry of the legend."""

    colour: str
    label: str


class HeatMap:
    """Collects traces in bounded memory: at most MAX_COLUMNS cells for each tensor.

    Args:
        statistic: The statistic to show, or None for the first that the traces have.
    """

    def __init__(self, statistic: str | None = None) -> None:
        self._statistic = statistic
        self._rows: dict[str, NDArray[np.float64]] = {}
        #: The first step in each column that is in use.
        self._column_steps: list[int] = []
        self._num_traces = 0
        self._traces_per_column = 1

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def add(self, trace: Trace) -> None:
        """Adds the next step's trace."""
        if self._num_traces == MAX_COLUMNS * self._traces_per_column:
            self._merge_column_pairs()
        column, offset = divmod(self._num_traces, self._traces_per_column)
        if offset == 0:
            self._column_steps.append(trace.step)
        self._num_traces += 1
        for name, statistics in trace.stats.items():
            if not self._statistic:
                self._statistic = next(iter(statistics))
            check_choice("statistic", self._statistic, statistics)
            cell = float(np.abs(statistics[self._statistic]).max())
            if math.isnan(cell) or (self._statistic == "nan-inf" and cell > 0):
                cell = _NOT_FINITE
            if name not in self._rows:
                self._rows[name] = np.full(MAX_COLUMNS, _NOT_RUN)
            self._rows[name][column] = max(self._rows[name][column], cell)

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns the SVG image, and saves it if there is a `path`."""
        if self.is_empty:
            raise ValueError('A heat map needs traces with statistics, as from mode="norm".')
        cells = np.array(list(self._rows.values()))[:, : len(self._column_steps)]
        colours, legend = _colour_cells(cells)
        name_length = min(max(map(len, self._rows)), _MAX_NAME_LENGTH)
        left = 14 + round(_CHARACTER_WIDTH * name_length)
        width = left + _PLOT_WIDTH + 24
        height = _HEADER_HEIGHT + _ROW_HEIGHT * len(cells) + 10

        elements = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
            f'width="{width}" height="{height}" font-family="monospace" font-size="11" role="img">',
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            _text(left, 18, f"{self._statistic} of each tensor, by step", 'font-weight="bold"'),
            *_draw_legend(left, legend),
            *_draw_step_labels(left, self._column_steps),
        ]
        for row, name in enumerate(self._rows):
            elements += _draw_row(left, _HEADER_HEIGHT + row * _ROW_HEIGHT, name, colours[row])
        image = "\n".join([*elements, "</svg>\n"])
        if path is not None:
            remote.write(path, image.encode())
        return image

    def _merge_column_pairs(self) -> None:
        """Frees the right half of the columns."""
        self._traces_per_column *= 2
        self._column_steps = self._column_steps[::2]
        half = MAX_COLUMNS // 2
        for row in self._rows.values():
            row[:half] = row.reshape(half, 2).max(axis=1)
            row[half:] = _NOT_RUN


def _colour_cells(cells: NDArray[np.float64]) -> tuple[NDArray[np.str_], list[_Swatch]]:
    """Returns each cell's colour on a logarithmic scale, and the legend of that scale."""
    positive = cells[(cells > 0) & (cells < _NOT_FINITE)]
    lower_bounds = np.zeros(1)
    if positive.size:
        # A few outliers must not flatten the rest, so the ends of the scale are open.
        low, high = np.quantile(positive, [0.02, 0.98])
        lower_bounds = np.append(0, np.unique(np.geomspace(low, high, len(_SHADES) - 1)))
    colours = np.array(_SHADES)[np.searchsorted(lower_bounds, cells, "right") - 1]
    colours[cells == _NOT_RUN] = _NOT_RUN_COLOUR
    colours[cells == _NOT_FINITE] = _NOT_FINITE_COLOUR

    pairs = zip(_SHADES, lower_bounds, strict=False)
    legend = [_Swatch(shade, f"{bound:.2g}") for shade, bound in pairs]
    legend += [_Swatch(_NOT_FINITE_COLOUR, "nan/inf"), _Swatch(_NOT_RUN_COLOUR, "not run")]
    return colours, legend


def _draw_legend(left: int, legend: list[_Swatch]) -> Iterator[str]:
    width = _PLOT_WIDTH // (len(_SHADES) + 2)
    for position, swatch in enumerate(legend):
        yield _box(left + position * width, 26, width - 2, swatch.colour)
        yield _text(left + position * width, 50, swatch.label)


def _draw_step_labels(left: int, steps: list[int]) -> Iterator[str]:
    column_width = _PLOT_WIDTH / len(steps)
    for column in range(0, len(steps), math.ceil(len(steps) / _MAX_STEP_LABELS)):
        yield _text(left + column * column_width, _HEADER_HEIGHT - 5, str(steps[column]))


def _draw_row(left: int, top: int, name: str, colours: NDArray[np.str_]) -> Iterator[str]:
    """Yields a tensor's label and its cells. Neighbours of one colour become a single box."""
    label = name if len(name) <= _MAX_NAME_LENGTH else "…" + name[1 - _MAX_NAME_LENGTH :]
    yield f"<g><title>{_escape(name)}</title>"
    yield _text(left - 6, top + 10, label, 'text-anchor="end"')
    column_width = _PLOT_WIDTH / len(colours)
    starts = np.flatnonzero(np.append(True, colours[1:] != colours[:-1]))
    for start, length in zip(starts, np.diff(starts, append=len(colours)), strict=True):
        yield _box(left + start * column_width, top, length * column_width, colours[start])
    yield "</g>"


def _box(x: float, y: int, width: float, colour: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW_HEIGHT - 1}" '
        f'fill="{colour}" shape-rendering="crispEdges"/>'
    )


def _text(x: float, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{_escape(text)}</text>'


def _escape(text: str) -> str:
    return html.escape(printable(text))
