"""Charts in SVG. Colors are numbers, which the style sheet has for a light and a dark page."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from oarlock.html.elements import Content, Html, tag
from oarlock.html.tables import swatch

#: Colors run from 0 to this one, which is gray, and two more near to it follow.
GRAY = 11
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 24, 12, 44
_WIDTH, _SMALL_WIDTH = 1100, 540


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    label: Callable[[float], str] = "{:g}".format
    is_log: bool = False

    @staticmethod
    def around(title: str, values: Sequence[float]) -> "Axis":
        """With some room at both ends, and labels that tell its ticks apart."""
        low, high = min(values), max(values)
        room = (high - low) / 20 if high - low > abs(high) * 1e-9 else abs(high) / 20 or 1
        digits = max(6, math.ceil(math.log10(max(abs(high) / room, 1))) + 1)
        return Axis(title, low - room, high + room, lambda value: f"{value:,.{digits}g}")

    def share(self, value: float) -> float:
        scale = math.log if self.is_log else float
        low, high = scale(self.low), scale(self.high)
        return (scale(value) - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[float]:
        """Powers of ten, or multiples of 1, 2 or 5 times one."""
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: len(powers) // 10 + 1]]
        if self.high <= self.low:
            return [self.low]
        least = (self.high - self.low) / 7
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= least)
        first, last = (round(end / step, 6) for end in (self.low, self.high))
        return [step * n for n in range(math.ceil(first), math.floor(last) + 1)]


class Point(NamedTuple):
    x: float
    y: float
    color: int
    radius: float
    #: Shown on hover.
    title: str


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    color: int


class Part(NamedTuple):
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
    """Two small ones fit side by side."""
    frame = _Frame(x, y, height or (260 if is_small else 420), is_small)
    drawn = [
        tag(
            "polyline",
            points=" ".join(f"{frame.x(a):.1f},{frame.y(b):.1f}" for a, b in line.points),
            class_=f"line c{line.color}",
        )
        for line in lines
    ]
    for p in points:
        place = {"cx": frame.x(p.x), "cy": frame.y(p.y), "r": p.radius}
        drawn.append(tag("circle", tag("title", p.title), class_=f"point c{p.color}", **place))
    return frame.around(drawn)


def columns(title: str, y: Axis, stacks: Sequence[Sequence[Part]]) -> Html:
    """A column for each stack, numbered from 1."""
    count = len(stacks)
    x = Axis(title, 0.5, count + 0.5, lambda n: f"{n:,.0f}" if n == round(n) else "")
    frame, half, drawn = _Frame(x, y, 220), 0.4 if count <= 100 else 0.5, []
    for number, stack in enumerate(stacks, 1):
        left, right = frame.x(number - half), frame.x(number + half)
        for part, low, high in _stacked(stack):
            place = {"x": left, "y": frame.y(high), "height": frame.y(low) - frame.y(high)}
            drawn.append(_rectangle(part, width=right - left, **place))
    return frame.around(drawn)


def bar(parts: Sequence[Part]) -> Html:
    """The parts of a whole, side by side."""
    whole = sum(part.value for part in parts)
    drawn = (
        _rectangle(part, x=low / whole, width=(high - low) / whole, height=1)
        for part, low, high in _stacked(parts)
    )
    return tag("svg", drawn, viewBox="0 0 1 1", preserveAspectRatio="none", class_="bar")


def legend(colors: Mapping[str, int]) -> Html:
    items = (tag("li", swatch(color), name) for name, color in colors.items())
    return tag("ul", items, class_="legend")


def _stacked(parts: Sequence[Part]) -> Iterator[tuple[Part, float, float]]:
    low = 0.0
    for part in parts:
        if part.value > 0:
            yield part, low, (low := low + part.value)


def _rectangle(part: Part, **place: float) -> Html:
    return tag("rect", tag("title", part.title), class_=f"c{part.color}", **place)


class _Frame:
    def __init__(self, x: Axis, y: Axis, height: int, is_small: bool = False) -> None:
        self._x, self._y, self._height = x, y, height
        self._width, self._kind = (_SMALL_WIDTH, "chart small") if is_small else (_WIDTH, "chart")

    def x(self, value: float) -> float:
        return _LEFT + self._x.share(value) * (self._width - _LEFT - _RIGHT)

    def y(self, value: float) -> float:
        return _TOP + (1 - self._y.share(value)) * (self._height - _TOP - _BOTTOM)

    def around(self, content: Content) -> Html:
        x, y, bottom = self._x, self._y, self._height - _BOTTOM
        marks = []
        for tick in x.ticks():
            marks.append(tag("line", x1=self.x(tick), x2=self.x(tick), y1=_TOP, y2=bottom))
            marks.append(tag("text", x.label(tick), x=self.x(tick), y=bottom + 17))
        for tick in y.ticks():
            at = self.y(tick)
            marks.append(tag("line", x1=_LEFT, x2=self._width - _RIGHT, y1=at, y2=at))
            marks.append(tag("text", y.label(tick), x=_LEFT - 7, y=at + 4, class_="end"))
        marks.append(tag("text", x.title, x=(self._width + _LEFT) / 2, y=self._height - 5))
        marks.append(tag("text", y.title, transform=f"translate(11 {bottom / 2}) rotate(-90)"))
        name = f"{y.title}, by {x.title}"
        box = f"0 0 {self._width} {self._height}"
        chart = tag("svg", marks, content, viewBox=box, role="img", aria_label=name)
        return tag("div", chart, class_=self._kind)
