"""A small canvas with axes, drawn as inline SVG. Colours come from the page's style sheet, by class."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from markupsafe import Markup

from halfstep.progress import printable

WIDTH = 1040
_TICKS = 5


@dataclass(frozen=True)
class Scale:
    """From values to pixels. A value beyond either end is drawn at that end."""

    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        value = self.high if math.isnan(value) else min(max(value, self.low), self.high)
        low, high, at = (math.log(each) if self.logarithmic else each for each in (self.low, self.high, value))
        return self.start + (at - low) / ((high - low) or 1) * (self.end - self.start)

    def ticks(self, count: int = _TICKS) -> list[float]:
        if self.logarithmic:
            powers = range(math.ceil(math.log10(self.low) - 1e-9), math.floor(math.log10(self.high) + 1e-9) + 1)
            return [10.0**power for power in powers]
        rough = (self.high - self.low) / count or 1
        unit = 10.0 ** math.floor(math.log10(rough))
        step = unit * next(each for each in (1, 2, 2.5, 5, 10) if each * unit >= rough)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def padded(values: Sequence[float], share: float = 0.1) -> tuple[float, float]:
    finite = [value for value in values if math.isfinite(value)] or [0]
    room = (max(finite) - min(finite)) * share or 1
    return min(finite) - room, max(finite) + room


class Canvas:
    def __init__(self, description: str, height: float, width: float = WIDTH) -> None:
        attributes = {"viewBox": f"0 0 {width:g} {height:g}", "role": "img", "aria-label": printable(description)}
        self._root = ElementTree.Element("svg", attributes)

    def markup(self) -> Markup:
        return Markup(ElementTree.tostring(self._root, "unicode", short_empty_elements=False))

    def line(self, x1: float, y1: float, x2: float, y2: float, style: str) -> None:
        self._add("line", style, x1=x1, y1=y1, x2=x2, y2=y2)

    def path(self, points: Sequence[tuple[float, float]], style: str) -> None:
        self._add("polyline", style, points=" ".join(f"{x:.1f},{y:.1f}" for x, y in points))

    def box(self, x1: float, y1: float, x2: float, y2: float, style: str, hint: str = "") -> None:
        self._add("rect", style, hint, x=min(x1, x2), y=min(y1, y2), width=abs(x2 - x1), height=abs(y2 - y1))

    def dot(self, x: float, y: float, style: str, hint: str = "") -> None:
        self._add("circle", style, hint, cx=x, cy=y, r=5.5)

    def text(self, x: float, y: float, content: str, style: str = "") -> None:
        self._add("text", style, x=x, y=y).text = printable(content)

    def grid_across(self, x: Scale, y: Scale, label: Callable[[float], str], count: int = _TICKS) -> None:
        for tick in y.ticks(count):
            self.line(x.start, y(tick), x.end, y(tick), "grid")
            self.text(x.start - 8, y(tick) + 4, label(tick), "tick end")

    def ticks_below(self, x: Scale, bottom: float, label: Callable[[float], str], count: int = 8) -> None:
        self.line(x.start, bottom, x.end, bottom, "axis")
        for tick in x.ticks(count):
            if text := label(tick):
                self.line(x(tick), bottom, x(tick), bottom + 4, "axis")
                self.text(x(tick), bottom + 18, text, "tick middle")

    def _add(self, tag: str, style: str, hint: str = "", **attributes: float | str) -> ElementTree.Element:
        written = {key: value if isinstance(value, str) else f"{value:.1f}" for key, value in attributes.items()}
        element = ElementTree.SubElement(self._root, tag, written | {"class": style})
        if hint:
            ElementTree.SubElement(element, "title").text = printable(hint)
        return element
