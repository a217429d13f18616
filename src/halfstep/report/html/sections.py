"""The sections that several commands' reports share."""

import math
from collections.abc import Mapping, Sequence

from halfstep.diagnose.figures import Culprit, LayerError
from halfstep.measure.figures import AccuracyComparison, ChangedSample, LayerFigures, SpeedComparison
from halfstep.report.html import charts
from halfstep.report.html.parts import Cell, Figure, Row, Section, Table, badge
from halfstep.report.sentences import METRIC_NAMES, error_text, figure, points

SPEED_HEADERS = [">Speed-up", ">95% interval", "Speed"]
_CULPRITS_DRAWN = 6
_LARGEST_ORDER = 1e30


def number(text: str, value: float | None) -> Cell:
    return Cell() if value is None else Cell(text, max(min(value, _LARGEST_ORDER), -_LARGEST_ORDER))


def milliseconds(value: float | None) -> Cell:
    return number(figure(value or 0), value)


def speed_cells(each: SpeedComparison | None) -> list[Cell]:
    if each is None:
        return [Cell()] * len(SPEED_HEADERS)
    low, high = each.interval
    return [number(f"{each.speedup:.2f}x", each.speedup), number(f"{low:.2f} to {high:.2f}", low), badge(each.verdict)]


def accuracy_headers(metrics: Mapping[str, float]) -> list[str]:
    names = [">" + METRIC_NAMES.get(name, name).replace("top", "Top") for name in metrics]
    return [*names, ">Change", ">95% interval", ">Agreement", "Accuracy", "Budget"]


def accuracy_cells(metrics: Mapping[str, float], each: AccuracyComparison | None) -> list[Cell]:
    cells = [number(f"{value:.2f}", value) for value in metrics.values()]
    if each is None:
        return cells + [Cell()] * len(accuracy_headers({}))
    return [
        *cells,
        number(change_text(each), each.difference),
        number(interval_text(each), each.interval[0]),
        number(f"{each.agreement or 0:.1f}%", each.agreement),
        badge(each.verdict),
        badge(each.budget),
    ]


def change_text(each: AccuracyComparison) -> str:
    return error_text(each.divergence) if each.metric == "divergence" else points(each.difference)


def interval_text(each: AccuracyComparison) -> str:
    low, high = each.interval
    if each.metric != "divergence":
        return f"{points(low)} to {points(high)}"
    return f"{figure(abs(high))} to {figure(abs(low))}" if math.isfinite(low) else ""


def change_unit(each: AccuracyComparison) -> str:
    if each.metric == "divergence":
        return "Error of the worst output channel, in per cent, as a loss"
    return f"Change in {METRIC_NAMES.get(each.metric, each.metric)}, in points"


def diagnosis_sections(name: str, layers: Sequence[LayerError], culprits: Sequence[Culprit]) -> list[Section]:
    if not layers:
        return []
    blamed = _by_layer(layers, culprits)
    legend = [("bar", "Own error"), *[("bar bad", "Own error, at a culprit")] * bool(blamed), ("trace", "Inherited")]
    sections = [
        Section(
            f"Error by depth in {name}",
            "Own error is what a layer makes from the baseline's inputs. Its effect is how far that alone moves a "
            "typical output channel.",
            [Figure(charts.errors_by_depth(layers, blamed), legend=legend)],
        )
    ]
    cards = [
        Figure(
            charts.histogram(each.histogram),
            ", ".join(each.nodes) or each.tensor or "",
            f"{each.code}, with an effect of {error_text(each.effect)}. Tensor '{each.tensor}' {each.evidence}.",
        )
        for each in culprits
        if each.histogram
    ]
    if cards:
        lead = "The baseline's values, counted on a logarithmic scale. Dashed lines mark where the format ends."
        sections.append(Section("The worst tensors", lead, cards=cards[:_CULPRITS_DRAWN]))
    return sections


def time_section(engines: Mapping[str, Sequence[LayerFigures]]) -> list[Section]:
    longest = max((layer.time_ms or 0 for layers in engines.values() for layer in layers), default=0)
    figures = []
    for name, layers in engines.items():
        totals: dict[str, float] = {}
        for layer in layers:
            totals[layer.precision] = totals.get(layer.precision, 0) + (layer.time_ms or 0)
        if total := sum(totals.values()):
            legend = [(f"bar {each}", f"{each} {figure(ms)} ms ({ms / total:.0%})") for each, ms in totals.items()]
            figures.append(Figure(charts.time_by_layer(layers, longest), name, legend=legend))
    return [Section("Time by layer and precision", "In ms, measured inside whole runs.", figures)] if figures else []


def layer_section(
    name: str, timed: Sequence[LayerFigures], errors: Sequence[LayerError] = (), culprits: Sequence[Culprit] = ()
) -> list[Section]:
    times, measured = {each.name: each for each in timed}, {each.name: each for each in errors}
    blamed, rows = _by_layer(errors, culprits), []
    layers: Sequence[LayerError | LayerFigures] = errors or timed
    for depth, layer in enumerate(layers, start=1):
        time, error, culprit = times.get(layer.name), measured.get(layer.name), blamed.get(layer.name)
        figures = (error.own, error.worst_channel, error.inherited, error.effect) if error else (None,) * 4
        cells = [
            number(str(depth), depth),
            Cell(layer.name, style="name", hint=", ".join(layer.nodes)),
            Cell(layer.kind),
            Cell(layer.precision, style=f"badge {layer.precision}", hint=(time and time.reason) or ""),
            Cell(time.tactic if time and not errors else "", style="name"),
            milliseconds(time.time_ms if time else None),
            *(number(error_text(value), value) for value in figures),
            Cell(culprit.code, style="badge bad", hint=culprit.evidence) if culprit else Cell(),
            Cell(charts.histogram(culprit.histogram, small=True), style="spark")
            if culprit and culprit.histogram
            else Cell(),
        ]
        rows.append(Row(cells, "culprit" if culprit else ""))
    headers = [">#", "Layer", "Kind", "Type", "Tactic", ">ms", ">Own", ">Worst channel", ">Inherited", ">Effect"]
    table = Table([*headers, "Cause", "Values and clip points"], rows)
    return [Section(f"Layers of {name}", "Click a heading to sort.", table=table)] if rows else []


def changed_section(each: AccuracyComparison | None) -> list[Section]:
    if each is None or not each.changed:
        return []
    headers = ["Sample", ">Label", f">Class in {each.baseline}", f">Class in {each.name}", "Outcome", ">Output error"]
    rows = [
        Row(
            [
                Cell(sample.name, style="name"),
                *(number(str(value), value) for value in (sample.label, sample.before, sample.after)),
                _outcome(sample),
                number(error_text(sample.divergence), sample.divergence),
            ]
        )
        for sample in each.changed
    ]
    lead = "Those whose class changed come first." if each.agreement is not None else ""
    return [Section(f"The samples that {each.name} changed most", lead, table=Table(headers, rows))]


def _outcome(sample: ChangedSample) -> Cell:
    if sample.before == sample.after:
        return Cell()
    if sample.label in (sample.before, sample.after):
        return (
            Cell("now right", style="badge good")
            if sample.after == sample.label
            else Cell("now wrong", style="badge bad")
        )
    return Cell("changed", style="badge doubt")


def _by_layer(layers: Sequence[LayerError], culprits: Sequence[Culprit]) -> dict[str, Culprit]:
    """Each culprit goes with the layer that writes its tensor, or else the first that holds one of its nodes."""
    found: dict[str, Culprit] = {}
    for culprit in culprits:
        writers = [layer for layer in layers if culprit.tensor and layer.tensor == culprit.tensor]
        holders = writers or [layer for layer in layers if set(culprit.nodes).intersection(layer.nodes)][:1]
        if holders:
            found.setdefault(max(holders, key=lambda layer: layer.effect or 0).name, culprit)
    return found
