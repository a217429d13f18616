"""The report of `explain`."""

from halfstep.findings import counted
from halfstep.measure.figures import LayerFigures
from halfstep.measure.verdicts import TIME_MARGIN
from halfstep.report.explanation import Listing, explain_listings, explain_verdicts
from halfstep.report.html import charts
from halfstep.report.html.parts import TONES, Cell, Figure, Page, Row, Section, Table, Tile
from halfstep.report.sentences import figure
from halfstep.results import ExplainResult

_TILES = 4


def explain_page(result: ExplainResult) -> Page:
    tiles = [
        Tile(run.name, f"{figure(run.median_ms)} ms", f"bound by {run.bound}" if run.bound else "")
        for run in result.runs
        if run.median_ms
    ]
    tones = {TONES[word] for each in result.comparisons for word in (each.verdict, each.accuracy_verdict) if word}
    figures = [*_speed_ups(result), *_times_by_layer(result)]
    return Page(
        "explain",
        counted(len(result.runs), "run"),
        explain_verdicts(result),
        next((tone for tone in ("bad", "doubt", "good") if tone in tones), ""),
        tiles[:_TILES],
        [*[Section("Time", figures=figures)] * bool(figures), *map(_section, explain_listings(result))],
    )


def _speed_ups(result: ExplainResult) -> list[Figure]:
    estimates = [
        charts.Estimate(each.name, each.speedup, each.interval, TONES[each.verdict])
        for each in result.comparisons
        if each.speedup and each.interval and each.verdict
    ]
    if not estimates:
        return []
    chart = charts.intervals(estimates, 1, TIME_MARGIN / 100, None, "x")
    return [Figure(chart, f"Speed-up over {result.runs[0].name}", legend=[("region", "Within the margin")])]


def _times_by_layer(result: ExplainResult) -> list[Figure]:
    longest = max((layer.time_ms or 0 for run in result.runs for layer in run.layers), default=0)
    figures = []
    for run in (run for run in result.runs if run.time_by_precision):
        kinds = ["reformat" if layer.reformat else layer.precision or "unknown" for layer in run.layers]
        layers = [
            LayerFigures(layer.name, (), "", kind, "", "", None, layer.time_ms)
            for layer, kind in zip(run.layers, kinds, strict=True)
        ]
        legend = [(f"bar {name}", f"{name} {share:.1f}%") for name, share in run.time_by_precision.items()]
        figures.append(Figure(charts.time_by_layer(layers, longest), f"{run.name}, ms by layer", legend=legend))
    return figures


def _section(listing: Listing) -> Section:
    rows = [Row([_cell(*each) for each in zip(listing.headers, row, strict=True)]) for row in listing.rows]
    return Section(listing.caption, table=Table(listing.headers, rows))


def _cell(header: str, content: str) -> Cell:
    is_number = header.startswith(">") and content
    return Cell(content, float(content.replace(",", "").rstrip("%")) if is_number else None)
