"""Charts in SVG: plots of lines and points, stacked columns, and a bar of parts.

A color is a number. page.css gives each number one shade for a light page and one for a dark page.
Sizes are in the units of the SVG's view box, which the browser scales to the page.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from oarlock.html.elements import Content, Html, tag
from oarlock.html.tables import swatch

#: The colors below this one are bright. It is gray, and the two after it are nearly so.
GRAY = 11

_WIDTH = 1100
_HEIGHT = 420
_SMALL_WIDTH = 540
_SMALL_HEIGHT = 260
_COLUMNS_HEIGHT = 220
#: The room around the data, for the axes' labels.
_LEFT_MARGIN = 72
_RIGHT_MARGIN = 24
_TOP_MARGIN = 12
_BOTTOM_MARGIN = 44
#: With more columns than this, there is no room for gaps between them.
_MAX_SPACED_COLUMNS = 100


class Axis(NamedTuple):
    """The range of one direction of a chart.

    Attributes:
        title: What is written along it.
        low: The value at its left or bottom end.
        high: The value at its other end.
        label: Formats the value of a tick.
        is_log: Whether its scale is logarithmic.
    """

    title: str
    low: float
    high: float
    label: Callable[[float], str] = "{:g}".format
    is_log: bool = False

    @staticmethod
    def around(title: str, values: Sequence[float]) -> "Axis":
        """An axis with some room at both ends, and enough digits to tell its ticks apart."""
        low = min(values)
        high = max(values)
        margin = (high - low) / 20
        if high - low <= abs(high) * 1e-9:
            # The values are all equal, apart from rounding.
            margin = abs(high) / 20 or 1
        digits = max(6, math.ceil(math.log10(max(abs(high) / margin, 1))) + 1)
        return Axis(title, low - margin, high + margin, lambda value: f"{value:,.{digits}g}")

    def position(self, value: float) -> float:
        """Where a value lies, from 0 at `low` to 1 at `high`."""
        scale = math.log if self.is_log else float
        low = scale(self.low)
        high = scale(self.high)
        return (scale(value) - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[float]:
        """A few round values in the range: powers of ten, or multiples of 1, 2 or 5 times one."""
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            stride = len(powers) // 10 + 1
            return [10.0**power for power in powers[::stride]]
        if self.high <= self.low:
            return [self.low]
        least_step = (self.high - self.low) / 7
        unit = 10.0 ** math.floor(math.log10(least_step))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least_step)
        # Rounding keeps a tick that lies at an end, but for the error of the division.
        first = math.ceil(round(self.low / step, 6))
        last = math.floor(round(self.high / step, 6))
        return [step * n for n in range(first, last + 1)]


class Point(NamedTuple):
    """A circle at (x, y) in the axes' units. Its `title` is shown on hover."""

    x: float
    y: float
    color: int
    radius: float
    title: str


class Line(NamedTuple):
    """A line through some (x, y) in the axes' units."""

    points: Sequence[tuple[float, float]]
    color: int


class Part(NamedTuple):
    """A piece of a bar or of a stacked column. Its `title` is shown on hover."""

    value: float
    color: int
    title: str


def plot(
    x: Axis,
    y: Axis,
    lines: Sequence[Line] = (),
    points: Sequence[Point] = (),
    *,
    height: int | None = None,
    is_small: bool = False,
) -> Html:
    """A chart of lines and points. Two small ones fit side by side."""
    if height is None:
        height = _SMALL_HEIGHT if is_small else _HEIGHT
    frame = _Frame(x, y, height, is_small)
    shapes = []
    for line in lines:
        corners = " ".join(f"{frame.x(a):.1f},{frame.y(b):.1f}" for a, b in line.points)
        shapes.append(tag("polyline", points=corners, class_=f"line c{line.color}"))
    for point in points:
        circle = tag(
            "circle",
            tag("title", point.title),
            class_=f"point c{point.color}",
            cx=frame.x(point.x),
            cy=frame.y(point.y),
            r=point.radius,
        )
        shapes.append(circle)
    return frame.draw(shapes)


def columns(title: str, y: Axis, stacks: Sequence[Sequence[Part]]) -> Html:
    """A chart with a column for each stack of parts. The columns are numbered from 1."""
    x = Axis(title, 0.5, len(stacks) + 0.5, label=_whole_number_label)
    frame = _Frame(x, y, _COLUMNS_HEIGHT)
    half_width = 0.4 if len(stacks) <= _MAX_SPACED_COLUMNS else 0.5
    shapes = []
    for number, stack in enumerate(stacks, 1):
        left = frame.x(number - half_width)
        width = frame.x(number + half_width) - left
        for part, low, high in _stacked(stack):
            top = frame.y(high)
            shapes.append(_rectangle(part, width=width, x=left, y=top, height=frame.y(low) - top))
    return frame.draw(shapes)


def bar(parts: Sequence[Part]) -> Html:
    """The parts of a whole, side by side over the width of the page."""
    whole = sum(part.value for part in parts)
    shapes = [
        _rectangle(part, x=low / whole, width=(high - low) / whole, height=1)
        for part, low, high in _stacked(parts)
    ]
    return tag("svg", shapes, viewBox="0 0 1 1", preserveAspectRatio="none", class_="bar")


def legend(colors: Mapping[str, int]) -> Html:
    """A row of names, each after a square of its color."""
    items = [tag("li", swatch(color), name) for name, color in colors.items()]
    return tag("ul", items, class_="legend")


def _whole_number_label(tick: float) -> str:
    return f"{tick:,.0f}" if tick == round(tick) else ""


def _stacked(parts: Sequence[Part]) -> Iterator[tuple[Part, float, float]]:
    """Each part that is not empty, with where it begins and ends when all are stacked from 0."""
    low = 0.0
    for part in parts:
        if part.value > 0:
            yield part, low, low + part.value
            low += part.value


def _rectangle(part: Part, **geometry: float) -> Html:
    return tag("rect", tag("title", part.title), class_=f"c{part.color}", **geometry)


class _Frame:
    """A chart's two axes. It maps values to the view box, and draws the grid and the labels."""

    def __init__(self, x_axis: Axis, y_axis: Axis, height: int, is_small: bool = False) -> None:
        self._x_axis = x_axis
        self._y_axis = y_axis
        self._height = height
        self._width = _SMALL_WIDTH if is_small else _WIDTH
        self._style = "chart small" if is_small else "chart"

    def x(self, value: float) -> float:
        room = self._width - _LEFT_MARGIN - _RIGHT_MARGIN
        return _LEFT_MARGIN + self._x_axis.position(value) * room

    def y(self, value: float) -> float:
        room = self._height - _TOP_MARGIN - _BOTTOM_MARGIN
        # In SVG, y grows downwards.
        return _TOP_MARGIN + (1 - self._y_axis.position(value)) * room

    def draw(self, shapes: Content) -> Html:
        """The whole chart, with `shapes` on top of the grid."""
        chart = tag(
            "svg",
            self._grid(),
            self._titles(),
            shapes,
            viewBox=f"0 0 {self._width} {self._height}",
            role="img",
            aria_label=f"{self._y_axis.title}, by {self._x_axis.title}",
        )
        return tag("div", chart, class_=self._style)

    def _grid(self) -> Iterator[Html]:
        """A line and a label for each tick of each axis."""
        bottom = self._height - _BOTTOM_MARGIN
        right = self._width - _RIGHT_MARGIN
        for tick in self._x_axis.ticks():
            x = self.x(tick)
            yield tag("line", x1=x, x2=x, y1=_TOP_MARGIN, y2=bottom)
            yield tag("text", self._x_axis.label(tick), x=x, y=bottom + 17)
        for tick in self._y_axis.ticks():
            y = self.y(tick)
            yield tag("line", x1=_LEFT_MARGIN, x2=right, y1=y, y2=y)
            yield tag("text", self._y_axis.label(tick), x=_LEFT_MARGIN - 7, y=y + 4, class_="end")

    def _titles(self) -> list[Html]:
        middle_x = (self._width + _LEFT_MARGIN) / 2
        middle_y = (self._height - _BOTTOM_MARGIN) / 2
        return [
            tag("text", self._x_axis.title, x=middle_x, y=self._height - 5),
            tag("text", self._y_axis.title, transform=f"translate(11 {middle_y}) rotate(-90)"),
        ]
