"""The tables and lines of figures that the terminal's reports share."""

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from halfstep.findings import counted
from halfstep.measure.figures import AccuracyComparison, EngineSpeed, LayerFigures, Profile, SpeedComparison
from halfstep.report import sentences
from halfstep.report.sentences import METRIC_NAMES, figure, points, shape_text, shapes_text
from halfstep.report.widgets import table, text, verdict
from halfstep.results import (
    InspectResult,
    Tensor,
)


def timing_caption(target: str, shapes: Mapping[str, Sequence[int]], rounds: int) -> str:
    return f"Speed on {target} at {shapes_text(shapes)}, over {counted(rounds, 'round')}"


def speed_table(
    caption: str, times: Sequence[tuple[str, float]], comparisons: Sequence[SpeedComparison | None]
) -> RenderableType:
    rows = []
    for (name, median_ms), each in zip(times, comparisons, strict=True):
        row: list[str | Text] = [name, f"{figure(median_ms)} ms"]
        if each:
            interval = f"{each.interval[0]:.2f} to {each.interval[1]:.2f}"
            row += [f"{each.speedup:.2f}x", interval, verdict(each.verdict), verdict(each.budget)]
        rows.append(row)
    return table(caption, ["Engine", ">Median", ">Speed-up", ">95% interval", "Verdict", "Required"], rows)


def accuracy_table(
    caption: str, scores: Sequence[tuple[str, Mapping[str, float]]], comparisons: Sequence[AccuracyComparison | None]
) -> RenderableType:
    metrics = [">" + METRIC_NAMES.get(name, name).replace("top", "Top") for name in scores[0][1]]
    caption += "" if metrics else f", without labels: outputs against {scores[0][0]}"
    changes = [">Change", ">95% interval", ">p"] if metrics else [">Worst channel", ">95% interval", ">Agreement"]
    rows = [
        [name, *map(per_cent, values.values()), *(_change_cells(each) if each else [])]
        for (name, values), each in zip(scores, comparisons, strict=True)
        if values or each
    ]
    return table(caption, ["Engine", *metrics, *changes, "Verdict", "Budget"], rows)


def _change_cells(each: AccuracyComparison) -> list[str | Text]:
    low, high = each.interval
    if each.p_value is None:
        cells = [f"{figure(each.divergence)}%", f"{figure(abs(high))} to {figure(abs(low))}", per_cent(each.agreement)]
    else:
        p_value = f"{each.p_value:.2g}" if each.p_value >= 0.001 else "<0.001"
        cells = [points(each.difference), f"{points(low)} to {points(high)}", p_value]
    return [*cells, verdict(each.verdict), verdict(each.budget)]


def latency_row(engine: EngineSpeed) -> list[str]:
    low, p90, p99 = (engine.percentiles_ms[key] for key in ("min", "p90", "p99"))
    values = [low, engine.median_ms, p90, p99, engine.throughput]
    cells = [*map(figure, values), sentences.throughput_range(engine), figure(engine.first_call_ms)]
    return [engine.name, *cells, counted(engine.warmup_calls, "call")]


def interface(result: InspectResult) -> RenderableType:
    rows = [["input", *_tensor_cells(tensor)] for tensor in result.inputs]
    rows += [["output", *_tensor_cells(tensor)] for tensor in result.outputs]
    return table("Inputs and outputs", ["", "Name", "Type", "Shape", "From", "To"], rows)


def raw_input(result: InspectResult) -> RenderableType:
    recipe = (result.task or {}).get("preprocessing", {})
    mean, std, divisor = (recipe.get(key) for key in ("mean", "std", "divisor"))
    order = "swaps them to BGR, " if recipe.get("channel_order") == "bgr" else ""
    return text(f"It takes uint8 RGB pixels in NHWC order, {order}and computes (pixel / {divisor} - {mean}) / {std}.")


def _tensor_cells(tensor: Tensor) -> list[str]:
    limits = [shape_text(limit) if limit else "" for limit in (tensor.min_shape, tensor.max_shape)]
    return [tensor.name, tensor.dtype, shape_text(tensor.shape), *limits]


def layer_table(caption: str, layers: Sequence[LayerFigures], total_ms: float | None = None) -> RenderableType:
    total_ms = total_ms or time_of(layers)
    decimals = 4 if total_ms < 10 else 2
    rows = []
    for layer in layers:
        rows.append([layer.name, layer.kind, layer.precision, layer.tactic])
        if layer.time_ms is not None and total_ms:
            rows[-1] += [f"{layer.time_ms:.{decimals}f}", f"{100 * layer.time_ms / total_ms:.1f}%"]
    return table(caption, ["Layer", "Kind", "Type", "Tactic", ">ms", ">Share"], rows)


def time_of(layers: Sequence[LayerFigures]) -> float:
    return sum(layer.time_ms or 0 for layer in layers)


def shares(profile: Profile, indent: str = "") -> RenderableType:
    splits = {"precision": profile.time_by_precision, "backend": profile.time_by_backend}
    lines = [
        f"{indent}Time by {title}: " + ", ".join(f"{name} {share:.1f}%" for name, share in shares.items())
        for title, shares in splits.items()
    ]
    return Group(*map(text, lines))


def reasons(layers: Sequence[LayerFigures]) -> list[list[str]]:
    names: dict[str, list[str]] = {}
    for layer in layers:
        if layer.reason:
            names.setdefault(layer.reason, []).append(layer.name)
    return [[reason, ", ".join(each)] for reason, each in names.items()]


def per_cent(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}%"
