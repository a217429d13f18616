"""Engines against their baseline, in speed and in accuracy, as tables, tiles and charts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from halfstep.findings import counted
from halfstep.measure.figures import AccuracyComparison, ChangedSample, SpeedComparison, Traffic
from halfstep.report import charts
from halfstep.report.document import TONES, Cell, Chart, Medium, Section, Table, Text, Tile, badge
from halfstep.report.sentences import (
    agreement_name,
    agreement_text,
    error_text,
    figure,
    interval_text,
    metric_change,
    metric_name,
    metric_text,
    shapes_text,
    traffic_text,
)

MOST_TILES = 4
CHANNEL_ERROR = (
    "A channel's error is the RMS of its difference from the baseline, in per cent of the baseline's RMS there."
)


def tone_of(comparison: AccuracyComparison | SpeedComparison) -> str:
    return TONES[comparison.budget or comparison.verdict]


def interval_chart(
    title: str, estimates: Sequence[charts.Estimate], neutral: float, margin: float, gate: float | None, suffix: str
) -> Chart:
    legend = [("region", "Counts as the same (--margin)"), *[("limit", "The limit that you set")] * (gate is not None)]
    return Chart(partial(charts.intervals, estimates, neutral, margin, gate, suffix), title, legend=legend)


def timing_caption(target: str, shapes: Mapping[str, Sequence[int]], replay: Traffic | None, rounds: int) -> str:
    inputs = f"in {traffic_text(replay)}" if replay else f"at {shapes_text(shapes)}"
    return f"Speed on {target} {inputs}, over {counted(rounds, 'round')}"


def speed_table(
    caption: str, times: Sequence[tuple[str, float | None, float, SpeedComparison | None]], chosen: str | None = None
) -> Table:
    """`times` has each engine's name, its total if it was replayed and its median, both in ms, and its comparison."""
    rows = []
    for name, total_ms, median_ms, each in times:
        total = "" if total_ms is None else f"{figure(total_ms)} ms"
        row: list[Cell] = [engine_name(name, chosen), total, f"{figure(median_ms)} ms"]
        if each:
            row += [f"{each.speedup:.2f}x", _speed_interval(each), badge(each.verdict), badge(each.budget)]
        rows.append(row)
    return Table(caption, ["Engine", ">Total", ">Median", ">Speed-up", ">95% interval", "Verdict", "Required"], rows)


def speed_tile(each: SpeedComparison, *, named: bool = False) -> Tile:
    label = f"Speed-up of {each.name}" if named else "Speed-up"
    return Tile(label, f"{each.speedup:.2f}x", f"95% interval {_speed_interval(each)}", tone_of(each))


def _speed_interval(each: SpeedComparison) -> str:
    return "{:.2f} to {:.2f}".format(*each.interval)


def engine_name(name: str, chosen: str | None = None) -> Text:
    return Text(name, "name chosen" if name == chosen else "name")


def accuracy_table(
    caption: str,
    scores: Sequence[tuple[str, Mapping[str, float], AccuracyComparison | None]],
    *,
    brief: bool = False,
    chosen: str | None = None,
    only: Medium | None = None,
) -> Table:
    """`scores` has each engine's name, metrics and comparison. If `brief`, a terminal shows one metric."""
    baseline, metrics, _ = scores[0]
    first = next((each for _, _, each in scores if each), None)
    if not metrics or (first and first.stand_in_labels):
        caption += f", without labels: {'answers' if metrics else 'outputs'} against {baseline}"
    headers = [
        "Engine",
        *(">" + metric_name(name).replace("top-", "Top-") for name in metrics),
        ">Change" if metrics else ">Worst channel",
        *(">95% interval", ">p-value", f">{agreement_name(first) if first else ''}", "Verdict", "Budget"),
    ]
    rows = []
    for name, values, each in scores:
        cells = [
            Text(metric_text(*item), only="html" if brief and index else None)
            for index, item in enumerate(values.items())
        ]
        if values or each:
            rows.append([engine_name(name, chosen), *cells, *(_change_cells(each) if each else [])])
    notes = [CHANNEL_ERROR] * (first is not None and not metrics)
    if any(each and each.verdict in ("worse", "undecided") and each.budget == "met" for _, _, each in scores):
        notes.append(
            "The verdict asks whether the change is within --margin, and the budget whether it is within --max-drop."
        )
    return Table(caption, headers, rows, footnotes=notes, only=only)


def _change_cells(each: AccuracyComparison) -> list[Cell]:
    cells: list[Cell]
    if each.p_value is None:
        cells = [f"{figure(each.divergence)}%", interval_text(each), "", agreement_text(each)]
    elif each.difference == -math.inf:
        cells = [""] * 4
    else:
        p_value = f"{each.p_value:.2g}" if each.p_value >= 0.001 else "<0.001"
        agreement = Text(agreement_text(each), only="html" if each.metric == "top1" else None)
        cells = [metric_change(each), interval_text(each), p_value, agreement]
    return [*cells, badge(each.verdict), badge(each.budget)]


def accuracy_tile(each: AccuracyComparison, *, named: bool = False) -> Tile:
    if each.metric == "divergence":
        label, change = "Worst output channel", error_text(each.divergence)
    else:
        label, change = f"Change in {metric_name(each.metric)}", metric_change(each)
    interval = f"95% interval {interval_text(each)}" if math.isfinite(each.interval[0]) else ""
    return Tile(f"{label} of {each.name}", change, interval, tone_of(each)) if named else Tile(label, change, interval)


def change_unit(each: AccuracyComparison) -> str:
    if each.metric == "divergence":
        return "Error of the worst output channel, in per cent"
    return f"Change in {metric_name(each.metric)}, in points{' (lower is better)' * each.lower_is_better}"


def as_tabled(gain: float, each: AccuracyComparison) -> float:
    """A result counts a gain as positive, and a table shows the error or the metric itself."""
    return -gain + 0 if each.metric == "divergence" or each.lower_is_better else gain


def change_estimate(each: AccuracyComparison, tone: str) -> charts.Estimate:
    low, high = sorted(as_tabled(end, each) for end in each.interval)
    return charts.Estimate(each.name, as_tabled(each.difference, each), (low, high), tone)


def changed_samples(each: AccuracyComparison | None) -> Iterator[Section]:
    if each is None or not each.changed:
        return
    headers = ["Sample", ">Label", f">Class in {each.baseline}", f">Class in {each.name}", "Outcome", ">Output error"]
    changed = each.changed if each.has_answers else [replace(one, before=None, after=None) for one in each.changed]
    rows: list[list[Cell]] = [
        [
            Text(sample.name, "name"),
            *("" if value is None else str(value) for value in (sample.label, sample.before, sample.after)),
            _outcome(sample),
            error_text(sample.divergence),
        ]
        for sample in changed
    ]
    lead = "Those whose class changed come first." if changed[0].before is not None else ""
    yield Section(f"The samples that {each.name} changed most", [Table("", headers, rows)], lead, only="html")


def _outcome(sample: ChangedSample) -> Cell:
    if sample.before == sample.after:
        return ""
    if sample.after == sample.label:
        return Text("now right", "badge", "good")
    return Text("now wrong", "badge", "bad") if sample.before == sample.label else Text("changed", "badge", "doubt")
