"""The charts of an HTML report, drawn as inline SVG. Colours come from the page's style sheet, by class."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree

from markupsafe import Markup

from halfstep.diagnose.figures import Distribution, LayerError
from halfstep.measure.statistics import Interval
from halfstep.progress import printable
from halfstep.report.sentences import error_text, figure

_WIDTH = 1040
_TICKS = 5
_LEFT, _RIGHT = 56, _WIDTH - 12
_LONGEST_LABEL = 34
_LABEL_HEIGHT, _CHARACTER_WIDTH = 15, 7
_WIDEST_BAR = 28
_ERROR_DECADES = 4
_LARGEST_ERROR = 1000


@dataclass(frozen=True)
class _Scale:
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


def _padded(values: Sequence[float], share: float = 0.1) -> tuple[float, float]:
    finite = [value for value in values if math.isfinite(value)] or [0]
    room = (max(finite) - min(finite)) * share or 1
    return min(finite) - room, max(finite) + room


class _Canvas:
    def __init__(self, description: str, height: float, width: float = _WIDTH) -> None:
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

    def grid_across(self, x: _Scale, y: _Scale, label: Callable[[float], str], count: int = _TICKS) -> None:
        for tick in y.ticks(count):
            self.line(x.start, y(tick), x.end, y(tick), "grid")
            self.text(x.start - 8, y(tick) + 4, label(tick), "tick end")

    def ticks_below(self, x: _Scale, bottom: float, label: Callable[[float], str], count: int = 8) -> None:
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


class Estimate(NamedTuple):
    name: str
    value: float
    interval: Interval
    tone: str


class LayerTime(NamedTuple):
    name: str
    precision: str
    ms: float


class Point(NamedTuple):
    speedup: Estimate
    change: Estimate


def trade_off(points: Sequence[Point], limit: float, is_ceiling: bool, unit: str) -> Markup:
    """Each candidate's accuracy against its speed-up. The budget is missed beyond `limit`."""
    canvas = _Canvas("Accuracy against speed", 294)
    x = _Scale(*_padded([end for each in points for end in each.speedup.interval], 0.2), _LEFT, _RIGHT)
    y = _Scale(*_padded([0, limit, *(end for each in points for end in each.change.interval)], 0.15), 250, 22)
    canvas.box(x.start, y(limit), x.end, y.end if is_ceiling else y.start, "region bad")
    canvas.grid_across(x, y, lambda value: f"{value:g}" if is_ceiling or not value else f"{value:+g}")
    canvas.line(x.start, y(limit), x.end, y(limit), "limit")
    canvas.text(x.start + 8, y.end + 15 if is_ceiling else y.start - 7, "over the accuracy budget", "note bad")
    canvas.ticks_below(x, y.start, "{:g}x".format)
    canvas.text(x.end, 288, f"Speed-up over {points[0].speedup.name}", "tick end")
    canvas.text(0, 11, unit, "tick")
    labels: list[tuple[float, float, float]] = []
    for speedup, change in points:
        across, up = x(speedup.value), y(change.value)
        canvas.line(x(speedup.interval[0]), up, x(speedup.interval[1]), up, f"whisker {change.tone}")
        canvas.line(across, y(change.interval[0]), across, y(change.interval[1]), f"whisker {change.tone}")
        canvas.dot(across, up, f"mark {change.tone}", f"{speedup.name}: {speedup.value:.2f}x, {figure(change.value)}")
        width = _CHARACTER_WIDTH * len(change.name)
        start, height = across + 9 if across + 9 + width < _WIDTH else across - 9 - width, up - 9
        while any(
            start < right and left < start + width and abs(height - other) < _LABEL_HEIGHT
            for left, right, other in labels
        ):
            height += _LABEL_HEIGHT + 12
        labels.append((start, start + width, height))
        canvas.text(start, height, change.name, "label")
    return canvas.markup()


def intervals(estimates: Sequence[Estimate], neutral: float, margin: float, floor: float | None, suffix: str) -> Markup:
    """One row for each estimate. The band around `neutral` counts as no difference."""
    bottom = 16 + 36 * len(estimates)
    canvas = _Canvas("Estimates with their 95% intervals", bottom + 26)
    ends = [neutral - margin, neutral + margin, neutral if floor is None else floor]
    left = 24 + _CHARACTER_WIDTH * max(len(_shortened(each.name)) for each in estimates)
    x = _Scale(*_padded(ends + [end for each in estimates for end in each.interval]), left, _RIGHT)
    canvas.box(x(neutral - margin), 4, x(neutral + margin), bottom, "region")
    canvas.line(x(neutral), 4, x(neutral), bottom, "axis")
    if floor is not None:
        canvas.line(x(floor), 4, x(floor), bottom, "limit")
    canvas.ticks_below(x, bottom, lambda value: f"{value:g}{suffix}")
    for index, each in enumerate(estimates):
        up = 28 + 36 * index
        hint = f"{each.name}: {f'{each.value:.2f}{suffix}' if suffix else figure(each.value)}"
        canvas.text(left - 14, up + 4, _shortened(each.name), "label end")
        canvas.line(x(each.interval[0]), up, x(each.interval[1]), up, f"whisker {each.tone}")
        canvas.dot(x(each.value), up, f"mark {each.tone}", hint)
    return canvas.markup()


def errors_by_depth(layers: Sequence[LayerError], culprits: Collection[str]) -> Markup:
    """Own error as bars and inherited error as a line, over each layer's effect on the outputs."""
    canvas = _Canvas("Own and inherited error by depth", 333)
    x = _Scale(0.5, len(layers) + 0.5, _LEFT, _RIGHT)
    peak = max((value for each in layers for value in (each.own, each.inherited) if value), default=1)
    top = 10.0 ** math.ceil(math.log10(min(peak, _LARGEST_ERROR)))
    errors = _Scale(top / 10**_ERROR_DECADES, top, 180, 22, logarithmic=True)
    largest = min(max((each.effect or 0 for each in layers), default=0), _LARGEST_ERROR)
    effects = _Scale(0, largest * 1.05 or 1, 292, 216)
    for scale, title, count in ((errors, "Error in the layer's result", 5), (effects, "Effect on the outputs", 3)):
        canvas.grid_across(x, scale, "{:g}%".format, count)
        canvas.text(0, scale.end - 11, title, "tick")
    half = _half_bar(x)
    for depth, each in enumerate(layers, start=1):
        style = "bar bad" if each.name in culprits else "bar"
        for scale, value in ((errors, each.own), (effects, each.effect)):
            if value:
                canvas.box(x(depth) - half, scale(value), x(depth) + half, scale.start, style)
    canvas.path([(x(depth), errors(e.inherited)) for depth, e in enumerate(layers, start=1) if e.inherited], "trace")
    for depth, each in enumerate(layers, start=1):
        figures = zip(("own", "inherited", "effect"), (each.own, each.inherited, each.effect), strict=True)
        hint = ", ".join([each.name, *(f"{name} {error_text(value)}" for name, value in figures if value is not None)])
        canvas.box(x(depth - 0.5), errors.end, x(depth + 0.5), effects.start, "hover", hint)
    _depth_axis(canvas, x, effects.start)
    return canvas.markup()


def time_by_layer(layers: Sequence[LayerTime], longest_ms: float) -> Markup:
    canvas = _Canvas("Time by layer", 153)
    x, y = _Scale(0.5, len(layers) + 0.5, _LEFT, _RIGHT), _Scale(0, longest_ms * 1.05 or 1, 112, 8)
    canvas.grid_across(x, y, "{:g}".format, 3)
    half = _half_bar(x)
    for depth, each in enumerate(layers, start=1):
        canvas.box(x(depth) - half, y(each.ms), x(depth) + half, y.start, f"bar {each.precision}")
        hint = f"{each.name}, {each.precision}, {figure(each.ms)} ms"
        canvas.box(x(depth - 0.5), y.end, x(depth + 0.5), y.start, "hover", hint)
    _depth_axis(canvas, x, y.start)
    return canvas.markup()


def histogram(values: Distribution, *, small: bool = False) -> Markup:
    """Counts on a logarithmic scale, or the rare values that set a range would not show."""
    width, bottom, top = (150, 27, 1) if small else (330, 96, 16)
    canvas = _Canvas("The tensor's values and its clip points", bottom + (1 if small else 24), width)
    room = (values.high - values.low) * 0.04
    x = _Scale(values.low - room, values.high + room, 0 if small else 12, width - (0 if small else 12))
    y = _Scale(0, math.log1p(max(values.counts)) or 1, bottom, top)
    step = (values.high - values.low) / len(values.counts)
    for index, count in enumerate(values.counts):
        start = values.low + index * step
        is_clipped = start >= values.clip_high or start + step <= values.clip_low
        if count > 0:
            canvas.box(x(start), y(math.log1p(count)), x(start + step), bottom, "bar bad" if is_clipped else "bar")
    clips = [clip for clip in (values.clip_low, values.clip_high) if x.low <= clip <= x.high]
    for clip in clips:
        canvas.line(x(clip), top, x(clip), bottom, "limit")
    if small:
        canvas.line(0, bottom, width, bottom, "axis")
    else:
        canvas.ticks_below(x, bottom, "{:.3g}".format, 5)
        canvas.text(x.end, 10, f"clips at {values.clip_low:.3g} and {values.clip_high:.3g}", "note bad end")
    return canvas.markup()


def _half_bar(x: _Scale) -> float:
    return min((x(1.5) - x(0.5)) * 0.8, _WIDEST_BAR) / 2


def _depth_axis(canvas: _Canvas, x: _Scale, bottom: float) -> None:
    canvas.ticks_below(x, bottom, lambda depth: f"{depth:g}" if depth == int(depth) else "", 12)
    canvas.text(x.end, bottom + 35, "Layers in running order", "tick end")


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
