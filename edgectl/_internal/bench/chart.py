"""A small chart as SVG: two scales, a grid, lines, bars and a legend. Labels stay text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

Point = tuple[float, float]

_WIDTH, _TOP, _PLOT_HEIGHT, _RIGHT, _BELOW = 520, 28, 220, 48, 40
_FONT, _LETTER, _ROW = 12, 7, 16  # in pixels: a font, a generous letter of it, and a line
_MAX_LABEL = 36  # letters
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555", "#7b3294")
_MAX_TICKS = 6


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the scale it is, from 0 to 1."""
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear(values: Sequence[float], show: Callable[[float], str], unit: int = 1) -> Scale:
    """It includes zero, and has ticks at 1, 2 or 5 times a power of ten of `unit`."""
    low, high = min([0, *values]), max([0, *values])
    high = high if high > low else 1
    rough = (high - low) / (_MAX_TICKS - 1)
    power = unit * 10.0 ** math.floor(math.log10(rough / unit))
    step = next(it * power for it in (1, 2, 5, 10, 20) if it * power >= rough)
    marks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Scale(marks[0], marks[-1], [(it, show(it)) for it in marks])


def logarithmic(values: Sequence[float], show: Callable[[float], str]) -> Scale:
    """Of positive values, in whole decades."""
    first = math.floor(math.log10(min(values)))
    last = max(math.ceil(math.log10(max(values))), first + 1)
    marks = [10.0**n for n in range(first, last + 1, math.ceil((last - first) / _MAX_TICKS))]
    return Scale(10.0**first, 10.0**last, [(it, show(it)) for it in marks], is_logarithmic=True)


def rows(names: Sequence[str]) -> Scale:
    """A row for each name, from the top down, at 0, 1, 2 and so on."""
    return Scale(len(names) - 0.5, -0.5, list(enumerate(names)))


def _shortened(label: str) -> str:
    return label if len(label) <= _MAX_LABEL else f"{label[: _MAX_LABEL - 1]}…"


class Chart:
    def __init__(self, title: str, x: Scale, y: Scale, x_label: str = "") -> None:
        self._x, self._y, self._legend_rows = x, y, 0
        self._left = _ROW + _LETTER * max(len(_shortened(label)) for _, label in y.ticks)
        self._plot_height = max(_PLOT_HEIGHT, _ROW * len(y.ticks))
        self._bottom, right = _TOP + self._plot_height, _WIDTH - _RIGHT
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.set("style", f"font: {_FONT}px sans-serif; background: #fff")
        self._text(title, _WIDTH / 2, _TOP - _FONT, "middle").set("font-weight", "bold")
        self._text(x_label, (self._left + right) / 2, self._bottom + 2 * _ROW, "middle")
        for value, label in x.ticks:
            at, _ = self._place((value, y.low))
            self._add("line", x1=at, x2=at, y1=_TOP, y2=self._bottom, stroke="#ddd")
            self._text(label, at, self._bottom + _ROW, "middle")
        for value, label in y.ticks:
            _, at = self._place((x.low, value))
            self._add("line", x1=self._left, x2=right, y1=at, y2=at, stroke="#ddd")
            self._text(_shortened(label), self._left - _LETTER, at + _FONT / 3, "end")
        frame = {"width": right - self._left, "height": self._plot_height}
        self._add("rect", x=self._left, y=_TOP, fill="none", stroke="#888", **frame)

    def _add(self, tag: str, **attributes: float | str) -> ElementTree.Element:
        words = {
            name.replace("_", "-"): it if isinstance(it, str) else f"{it:.1f}"
            for name, it in attributes.items()
        }
        return ElementTree.SubElement(self._root, tag, words)

    def _text(self, text: str, x: float, y: float, anchor: str) -> ElementTree.Element:
        element = self._add("text", x=x, y=y, text_anchor=anchor)
        element.text = "".join(it if it.isprintable() else " " for it in text)
        return element

    def _place(self, point: Point) -> Point:
        x = self._left + self._x.share(point[0]) * (_WIDTH - _RIGHT - self._left)
        return x, self._bottom - self._y.share(point[1]) * self._plot_height

    def line(self, label: str, points: Sequence[Point], is_dotted: bool = False) -> str:
        """Draws it with its row of the legend, and gives its colour."""
        colour = _COLOURS[self._legend_rows % len(_COLOURS)]
        pen = {"stroke": colour, "stroke_width": "2", "fill": "none"}
        pen |= {"stroke_dasharray": "2 3"} if is_dotted else {}
        places = " ".join(f"{x:.1f},{y:.1f}" for x, y in map(self._place, points))
        self._add("polyline", points=places, **pen)
        at = self._bottom + _BELOW + _ROW * (self._legend_rows + 0.5)
        self._add("line", x1=self._left, x2=self._left + 24, y1=at, y2=at, **pen)
        self._text(label, self._left + 32, at + _FONT / 3, "start")
        self._legend_rows += 1
        return colour

    def dots(self, points: Sequence[Point], colour: str) -> None:
        for x, y in map(self._place, points):
            self._add("circle", cx=x, cy=y, r=3, fill=colour)

    def bar(self, row: int, value: float) -> None:
        """From zero, or from the start of a logarithmic scale."""
        start, top = self._place((self._x.low if self._x.is_logarithmic else 0, row - 0.4))
        end, bottom = self._place((value, row + 0.4))
        size = {"width": abs(end - start), "height": bottom - top}
        self._add("rect", x=min(start, end), y=top, fill="#9ecae1", **size)

    def svg(self) -> str:
        height = self._bottom + _BELOW + _ROW * self._legend_rows + _FONT // 2
        self._root.attrib |= {"width": str(_WIDTH), "height": str(height)}
        self._root.set("viewBox", f"0 0 {_WIDTH} {height}")
        return ElementTree.tostring(self._root, encoding="unicode")
