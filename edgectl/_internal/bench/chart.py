"""A small chart as SVG: two scales, a grid, lines, bars and a legend. Labels stay text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree

# In pixels.
_WIDTH = 520
_PLOT_HEIGHT = 220  # at least
_TOP = 28  # the margin above the plot, for the title
_RIGHT = 48  # the margin to its right
_BELOW = 40  # between the plot and the legend, for the x axis's labels
_FONT = 12
_LETTER = 7  # a generous estimate of a letter's width
_ROW = 16  # the height of a line of text
_LEGEND_SAMPLE = 24  # the length of a line's sample in the legend
_LEGEND_INDENT = 32  # of the label beside that sample

_HALF_BAR = 0.4  # of a row's height
_MAX_LABEL = 36  # letters
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555", "#7b3294")
_MAX_TICKS = 6


class Point(NamedTuple):
    x: float
    y: float


class Tick(NamedTuple):
    value: float
    label: str


@dataclass(frozen=True)
class Scale:
    """An axis, which has `low` at its left or bottom end."""

    low: float
    high: float
    ticks: Sequence[Tick]
    is_logarithmic: bool = False

    def fraction(self, value: float) -> float:
        """How far along the scale a value is, from 0 to 1."""
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear(values: Sequence[float], show: Callable[[float], str], unit: int = 1) -> Scale:
    """A scale for zero and `values`. Ticks are 1, 2 or 5 times a power of ten of `unit` apart."""
    low, high = min([0, *values]), max([0, *values])
    if high == low:
        high = 1
    least_step = (high - low) / (_MAX_TICKS - 1)
    power = unit * 10.0 ** math.floor(math.log10(least_step / unit))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least_step)
    marks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Scale(marks[0], marks[-1], [Tick(mark, show(mark)) for mark in marks])


def logarithmic(values: Sequence[float], show: Callable[[float], str]) -> Scale:
    """A scale of whole decades for `values`, which must be positive."""
    first = math.floor(math.log10(min(values)))
    last = max(math.ceil(math.log10(max(values))), first + 1)
    decades_per_tick = math.ceil((last - first) / _MAX_TICKS)
    marks = [10.0**n for n in range(first, last + 1, decades_per_tick)]
    ticks = [Tick(mark, show(mark)) for mark in marks]
    return Scale(10.0**first, 10.0**last, ticks, is_logarithmic=True)


def rows(names: Sequence[str]) -> Scale:
    """A scale with a row for each name, from the top down, at 0, 1, 2 and so on."""
    return Scale(len(names) - 0.5, -0.5, [Tick(row, name) for row, name in enumerate(names)])


def _shortened(label: str) -> str:
    return label if len(label) <= _MAX_LABEL else f"{label[: _MAX_LABEL - 1]}…"


class Chart:
    """Draws its title, grid and frame when it is made. Points are given in the scales' units."""

    def __init__(self, title: str, x: Scale, y: Scale, x_label: str = "") -> None:
        self._x, self._y = x, y
        self._legend_rows = 0
        self._left = _ROW + _LETTER * max(len(_shortened(label)) for _, label in y.ticks)
        self._plot_height = max(_PLOT_HEIGHT, _ROW * len(y.ticks))
        self._bottom = _TOP + self._plot_height
        right = _WIDTH - _RIGHT
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.set("style", f"font: {_FONT}px sans-serif; background: #fff")
        self._text(title, _WIDTH / 2, _TOP - _FONT, "middle").set("font-weight", "bold")
        self._text(x_label, (self._left + right) / 2, self._bottom + 2 * _ROW, "middle")
        for value, label in x.ticks:
            at = self._to_pixels(Point(value, y.low)).x
            self._add("line", x1=at, x2=at, y1=_TOP, y2=self._bottom, stroke="#ddd")
            self._text(label, at, self._bottom + _ROW, "middle")
        for value, label in y.ticks:
            at = self._to_pixels(Point(x.low, value)).y
            self._add("line", x1=self._left, x2=right, y1=at, y2=at, stroke="#ddd")
            self._text(_shortened(label), self._left - _LETTER, at + _FONT / 3, "end")
        frame = {"width": right - self._left, "height": self._plot_height}
        self._add("rect", x=self._left, y=_TOP, fill="none", stroke="#888", **frame)

    def _add(self, tag: str, **attributes: float | str) -> ElementTree.Element:
        texts = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self._root, tag, texts)

    def _text(self, text: str, x: float, y: float, anchor: str) -> ElementTree.Element:
        element = self._add("text", x=x, y=y, text_anchor=anchor)
        element.text = "".join(letter if letter.isprintable() else " " for letter in text)
        return element

    def _to_pixels(self, point: Point) -> Point:
        x = self._left + self._x.fraction(point.x) * (_WIDTH - _RIGHT - self._left)
        y = self._bottom - self._y.fraction(point.y) * self._plot_height
        return Point(x, y)

    def line(self, label: str, points: Sequence[Point], *, is_dotted: bool = False) -> str:
        """Draws a line and its row of the legend. Returns the line's colour."""
        colour = _COLOURS[self._legend_rows % len(_COLOURS)]
        pen = {"stroke": colour, "stroke_width": "2", "fill": "none"}
        if is_dotted:
            pen["stroke_dasharray"] = "2 3"
        corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in map(self._to_pixels, points))
        self._add("polyline", points=corners, **pen)
        row_y = self._bottom + _BELOW + _ROW * (self._legend_rows + 0.5)
        self._add("line", x1=self._left, x2=self._left + _LEGEND_SAMPLE, y1=row_y, y2=row_y, **pen)
        self._text(label, self._left + _LEGEND_INDENT, row_y + _FONT / 3, "start")
        self._legend_rows += 1
        return colour

    def dots(self, points: Sequence[Point], colour: str) -> None:
        for x, y in map(self._to_pixels, points):
            self._add("circle", cx=x, cy=y, r=3, fill=colour)

    def bar(self, row: int, value: float) -> None:
        """Draws a horizontal bar to `value`: from zero, or a logarithmic scale's start."""
        origin = self._x.low if self._x.is_logarithmic else 0
        start, top = self._to_pixels(Point(origin, row - _HALF_BAR))
        end, bottom = self._to_pixels(Point(value, row + _HALF_BAR))
        size = {"width": abs(end - start), "height": bottom - top}
        self._add("rect", x=min(start, end), y=top, fill="#9ecae1", **size)

    def svg(self) -> str:
        height = self._bottom + _BELOW + _ROW * self._legend_rows + _FONT // 2
        self._root.attrib |= {"width": str(_WIDTH), "height": str(height)}
        self._root.set("viewBox", f"0 0 {_WIDTH} {height}")
        return ElementTree.tostring(self._root, encoding="unicode")
