"""The charts of an HTML report."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from markupsafe import Markup

from halfstep.diagnose.figures import Distribution, LayerError
from halfstep.measure.statistics import Interval
from halfstep.report.sentences import error_text, figure
from halfstep.report.svg import WIDTH, Canvas, Scale, padded

_LEFT, _RIGHT = 56, WIDTH - 12
_LONGEST_LABEL = 34
_LABEL_HEIGHT, _CHARACTER_WIDTH = 15, 7
_WIDEST_BAR = 28
_ERROR_DECADES = 4
_LARGEST_ERROR = 1000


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
    latency: Estimate
    change: Estimate


def trade_off(points: Sequence[Point], floor: float, unit: str) -> Markup:
    """Each candidate's change in accuracy against its latency. Below `floor` the budget is missed."""
    canvas = Canvas("Accuracy against latency", 294)
    x = Scale(0, padded([each.latency.interval[1] for each in points] + [0])[1], _LEFT, _RIGHT)
    y = Scale(*padded([0, floor, *(end for each in points for end in each.change.interval)], 0.15), 250, 22)
    canvas.box(x.start, y(floor), x.end, y.start, "region bad")
    canvas.grid_across(x, y, lambda value: f"{value:+g}" if value else "0")
    canvas.line(x.start, y(floor), x.end, y(floor), "limit")
    canvas.text(x.start + 8, y(floor) + 15, "over the budget", "note bad")
    canvas.ticks_below(x, y.start, "{:g}".format)
    canvas.text(x.end, 288, "Median latency in ms", "tick end")
    canvas.text(0, 11, unit, "tick")
    labels: list[tuple[float, float, float]] = []
    for latency, change in points:
        across, up = x(latency.value), y(change.value)
        canvas.line(x(latency.interval[0]), up, x(latency.interval[1]), up, f"whisker {change.tone}")
        canvas.line(across, y(change.interval[0]), across, y(change.interval[1]), f"whisker {change.tone}")
        canvas.dot(across, up, f"mark {change.tone}", f"{change.name}: {figure(latency.value)} ms, {change.value:+.2f}")
        end, height = across + 9 + _CHARACTER_WIDTH * len(change.name), up - 9
        while any(
            across < right and left < end and abs(height - other) < _LABEL_HEIGHT for left, right, other in labels
        ):
            height += _LABEL_HEIGHT + 12
        labels.append((across, end, height))
        canvas.text(across + 9, height, change.name, "label")
    return canvas.markup()


def intervals(estimates: Sequence[Estimate], neutral: float, margin: float, floor: float | None, suffix: str) -> Markup:
    """One row for each estimate. The band around `neutral` counts as no difference."""
    bottom = 16 + 36 * len(estimates)
    canvas = Canvas("Estimates with their 95% intervals", bottom + 26)
    ends = [neutral - margin, neutral + margin, neutral if floor is None else floor]
    left = 24 + _CHARACTER_WIDTH * max(len(_shortened(each.name)) for each in estimates)
    x = Scale(*padded(ends + [end for each in estimates for end in each.interval]), left, _RIGHT)
    canvas.box(x(neutral - margin), 4, x(neutral + margin), bottom, "region")
    canvas.line(x(neutral), 4, x(neutral), bottom, "axis")
    if floor is not None:
        canvas.line(x(floor), 4, x(floor), bottom, "limit")
    canvas.ticks_below(x, bottom, lambda value: f"{value:g}{suffix}")
    for index, each in enumerate(estimates):
        up = 28 + 36 * index
        canvas.text(left - 14, up + 4, _shortened(each.name), "label end")
        canvas.line(x(each.interval[0]), up, x(each.interval[1]), up, f"whisker {each.tone}")
        canvas.dot(x(each.value), up, f"mark {each.tone}", f"{each.name}: {each.value:.2f}{suffix}")
    return canvas.markup()


def errors_by_depth(layers: Sequence[LayerError], culprits: Collection[str]) -> Markup:
    """Own error as bars and inherited error as a line, over each layer's effect on the outputs."""
    canvas = Canvas("Own and inherited error by depth", 333)
    x = Scale(0.5, len(layers) + 0.5, _LEFT, _RIGHT)
    peak = max((value for each in layers for value in (each.own, each.inherited) if value), default=1)
    top = 10.0 ** math.ceil(math.log10(min(peak, _LARGEST_ERROR)))
    errors = Scale(top / 10**_ERROR_DECADES, top, 180, 22, logarithmic=True)
    largest = min(max((each.effect or 0 for each in layers), default=0), _LARGEST_ERROR)
    effects = Scale(0, largest * 1.05 or 1, 292, 216)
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
    canvas = Canvas("Time by layer", 153)
    x, y = Scale(0.5, len(layers) + 0.5, _LEFT, _RIGHT), Scale(0, longest_ms * 1.05 or 1, 112, 8)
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
    canvas = Canvas("The tensor's values and its clip points", bottom + (1 if small else 24), width)
    room = (values.high - values.low) * 0.04
    x = Scale(values.low - room, values.high + room, 0 if small else 12, width - (0 if small else 12))
    y = Scale(0, math.log1p(max(values.counts)) or 1, bottom, top)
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


def _half_bar(x: Scale) -> float:
    return min((x(1.5) - x(0.5)) * 0.8, _WIDEST_BAR) / 2


def _depth_axis(canvas: Canvas, x: Scale, bottom: float) -> None:
    canvas.ticks_below(x, bottom, lambda depth: f"{depth:g}" if depth == int(depth) else "", 12)
    canvas.text(x.end, bottom + 35, "Layers in running order", "tick end")


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
