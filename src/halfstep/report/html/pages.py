"""Each command's report: the verdict, the headline figures, and then the evidence."""

import re
from collections.abc import Iterable
from functools import singledispatch

from halfstep.findings import counted
from halfstep.measure.figures import AccuracyComparison, EngineSpeed, SpeedComparison
from halfstep.report import devices, sentences
from halfstep.report.html import charts, sections
from halfstep.report.html.charts import Estimate, Point
from halfstep.report.html.explanation import explain_page
from halfstep.report.html.parts import TONES, Cell, Figure, Page, Row, Section, Table, Tile, badge
from halfstep.report.html.sections import accuracy_cells, accuracy_headers, milliseconds, number, speed_cells
from halfstep.report.roofline import roofline_grids
from halfstep.report.sentences import METRIC_NAMES, error_text, figure, shapes_text, target_text
from halfstep.results import (
    BenchResult,
    Candidate,
    DiffResult,
    DlaOptimizeResult,
    EvalResult,
    OptimizeResult,
    Result,
)

_TILES = 4


@singledispatch
def page_of(result: Result) -> Page:
    raise TypeError(f"{type(result).__name__} has no report")


page_of.register(explain_page)


@page_of.register
def _optimize(result: OptimizeResult) -> Page:
    if result.candidates[0].dla_share is not None:
        return _optimize_for_dla(result)
    baseline, by_name = result.candidates[0], {each.name: each for each in result.candidates}
    chosen = by_name[result.chosen]
    diagnosed = by_name[result.diagnosed] if result.diagnosed else chosen
    tiles = [Tile("Chosen", chosen.name, f"{figure(chosen.median_ms)} ms a call")]
    if chosen.bench and chosen.eval:
        budget = Tile("Budget", result.budget, f"--max-drop {result.max_drop:g}", TONES[result.budget])
        tiles += [_speed_tile(chosen.bench), _accuracy_tile(chosen.eval), budget]
    tiles += _unproven_tiles(result)
    context = f"{target_text(result.device, result.threads)}, {shapes_text(result.shapes)}"
    return Page(
        "optimize",
        f"{context}, {counted(result.samples, 'held-out sample')}",
        [sentences.optimize_verdict(result)],
        "doubt" if result.unproven else TONES[result.budget] if chosen is not baseline else "",
        tiles,
        [
            _candidates(result),
            *sections.diagnosis_sections(diagnosed.name, result.layers, result.culprits),
            *sections.time_section({each.name: each.layers for each in (baseline, diagnosed, chosen)}),
            *sections.layer_section(diagnosed.name, diagnosed.layers, result.layers, result.culprits),
            *sections.changed_section(chosen.eval or diagnosed.eval),
        ],
    )


def _optimize_for_dla(result: DlaOptimizeResult) -> Page:
    chosen, metrics = (
        next(each for each in result.candidates if each.name == result.chosen),
        result.candidates[0].metrics,
    )
    tiles = [Tile("Chosen", chosen.name, f"{chosen.dla_share:.0f}% of the arithmetic on the DLA")]
    rows = [
        Row([Cell(each.name, style="name"), *accuracy_cells(each.metrics, each.eval)])
        for each in result.candidates
        if each.eval or each is result.candidates[0]
    ]
    table = Table(["Candidate", *accuracy_headers(metrics)], rows)
    return Page(
        "optimize",
        f"{result.device}, {shapes_text(result.shapes)}, {counted(result.samples, 'held-out sample')}",
        [sentences.optimize_verdict(result)],
        "doubt" if result.unproven else TONES[result.budget] if chosen.eval else "",
        tiles + ([_accuracy_tile(chosen.eval)] if chosen.eval else []) + _unproven_tiles(result),
        [
            _grid_section(devices.shares_grid(result)),
            Section("Accuracy", table=table, notes=sentences.search_notes(result)),
            *sections.layer_section(chosen.name, chosen.layers),
            *sections.changed_section(chosen.eval),
        ],
    )


@page_of.register
def _diff(result: DiffResult) -> Page:
    outputs = result.outputs
    tiles = [
        Tile("Typical output channel", error_text(outputs.mean_divergence), "RMS error"),
        Tile("Worst output channel", error_text(outputs.divergence), "RMS error"),
    ]
    if outputs.metric != "divergence":
        tiles.append(_accuracy_tile(outputs))
    elif outputs.agreement is not None:
        tiles.append(Tile("Agreement", f"{outputs.agreement:.1f}%", "of samples keep their class"))
    if result.layers:
        tone = "bad" if result.culprits else "good"
        tiles.append(Tile("Culprits", str(len(result.culprits)), f"in {counted(len(result.layers), 'layer')}", tone))
    sides = " against ".join(dict.fromkeys(result.devices))
    counts = f", layers on {result.layer_samples}, effects on {result.effect_samples}" if result.layers else ""
    return Page(
        "diff",
        f"{sides}, outputs on {counted(result.samples, 'sample')}{counts}",
        [sentences.diff_verdict(result), *devices.diff_verdicts(result)],
        "bad" if result.culprits else "good" if result.layers else "doubt",
        tiles,
        [
            *map(_grid_section, devices.diff_grids(result)),
            *sections.diagnosis_sections(outputs.name, result.layers, result.culprits),
            *sections.layer_section(outputs.name, (), result.layers, result.culprits),
            *sections.changed_section(outputs),
        ],
    )


@page_of.register
def _eval(result: EvalResult) -> Page:
    first, comparisons = result.engines[0], result.comparisons
    rows = [
        Row([Cell(engine.name, style="name"), *accuracy_cells(engine.metrics, each)])
        for engine, each in zip(result.engines, [None, *comparisons], strict=True)
    ]
    figures = []
    if comparisons:
        floor = None if result.max_drop is None else -result.max_drop
        estimates = [Estimate(each.name, each.difference, each.interval, _tone(each)) for each in comparisons]
        chart = charts.intervals(estimates, 0, result.margin, floor, "")
        figures.append(Figure(chart, sections.change_unit(comparisons[0]), legend=_interval_legend(floor)))
    scores = [Tile(METRIC_NAMES.get(name, name), f"{value:.2f}%", first.name) for name, value in first.metrics.items()]
    return Page(
        "eval",
        counted(result.samples, "sample"),
        sentences.eval_verdicts(result),
        _worst_tone(comparisons),
        [*scores, *(_accuracy_tile(each, named=True) for each in comparisons)][:_TILES],
        [
            Section("Accuracy", figures=figures, table=Table(["Engine", *accuracy_headers(first.metrics)], rows)),
            *(section for each in comparisons for section in sections.changed_section(each)),
        ],
    )


@page_of.register
def _bench(result: BenchResult) -> Page:
    first, comparisons = result.engines[0], result.comparisons
    rows = [
        Row(
            [
                Cell(engine.name, style="name"),
                *map(milliseconds, (engine.median_ms, engine.percentiles_ms["p90"], engine.percentiles_ms["p99"])),
                number(figure(engine.throughput), engine.throughput),
                number(
                    sentences.throughput_range(engine), engine.throughput_interval and engine.throughput_interval[0]
                ),
                *speed_cells(each),
                badge(each.budget if each else None),
            ]
        )
        for engine, each in zip(result.engines, [None, *comparisons], strict=True)
    ]
    headers = [
        "Engine",
        ">Median ms",
        ">p90",
        ">p99",
        ">Samples/s",
        ">95% interval",
        *sections.SPEED_HEADERS,
        "Required",
    ]
    figures = []
    if comparisons:
        estimates = [Estimate(each.name, each.speedup, each.interval, _tone(each)) for each in comparisons]
        chart = charts.intervals(estimates, 1, result.margin / 100, result.min_speedup, "x")
        figures.append(Figure(chart, f"Speed-up over {first.name}", legend=_interval_legend(result.min_speedup)))
    latency = Tile("Median latency", f"{figure(first.median_ms)} ms", first.name)
    return Page(
        "bench",
        f"{sentences.callers_text(result)}, {shapes_text(first.shapes)}, {counted(result.rounds, 'round')}",
        sentences.bench_verdicts(result),
        _worst_tone(comparisons),
        [latency, *(_speed_tile(each, named=True) for each in comparisons)][:_TILES],
        [
            Section("Speed", figures=figures, table=Table(headers, rows)),
            *sections.time_section({engine.name: engine.layers for engine in result.engines}),
            *(section for engine in result.engines for section in _bench_layers(engine)),
        ],
    )


def _bench_layers(engine: EngineSpeed) -> list[Section]:
    limits = roofline_grids(engine.name, engine.roofline) if engine.roofline else ()
    return [*map(_grid_section, limits), *sections.layer_section(engine.name, engine.layers)]


def _grid_section(grid: devices.Grid) -> Section:
    def cell(header: str, content: str) -> Cell:
        digits = re.match(r"[\d.]+(e[-+]\d+)?", content.replace(",", "")) if header.startswith(">") else None
        return number(content, float(digits[0])) if digits else Cell(content)

    return Section(grid.caption, table=Table(grid.headers, [Row([*map(cell, grid.headers, row)]) for row in grid.rows]))


def _candidates(result: OptimizeResult) -> Section:
    baseline = result.candidates[0]
    rows = [
        Row(
            [
                Cell(each.name, style="name"),
                milliseconds(each.median_ms),
                *speed_cells(each.bench),
                *accuracy_cells(dict(list(each.metrics.items())[:1]), each.eval),
            ],
            "chosen" if each.name == result.chosen else "",
        )
        for each in result.candidates
    ]
    headers = ["Candidate", ">ms", *sections.SPEED_HEADERS, *accuracy_headers(dict(list(baseline.metrics.items())[:1]))]
    figures = []
    if first := next((each.eval for each in result.candidates if each.eval), None):
        points = [_point(each, baseline, each.name == result.chosen) for each in result.candidates]
        figures.append(Figure(charts.trade_off(points, -result.max_drop, sections.change_unit(first))))
    lead = "Bars are 95% intervals, paired with the baseline by sample and by round."
    return Section("Accuracy against latency", lead, figures, (), Table(headers, rows), sentences.search_notes(result))


def _unproven_tiles(result: OptimizeResult) -> list[Tile]:
    needs = f"needs about {result.samples_to_prove:,} samples, or" if result.samples_to_prove else "needs"
    return [Tile("Unproven", result.unproven, f"{needs} --no-strict", "doubt")] if result.unproven else []


def _point(each: Candidate, baseline: Candidate, is_chosen: bool) -> Point:
    """Latency is the baseline's over the paired speed-up, whose interval it then shares."""
    tone = "good" if is_chosen else "bad" if each.eval and each.eval.budget == "missed" else ""
    speedup, (low, high) = (each.bench.speedup, each.bench.interval) if each.bench else (1, (1, 1))
    change, interval = (each.eval.difference, each.eval.interval) if each.eval else (0, (0, 0))
    ms = baseline.median_ms
    return Point(
        Estimate(each.name, ms / speedup, (ms / high, ms / low), tone), Estimate(each.name, change, interval, tone)
    )


def _speed_tile(each: SpeedComparison, *, named: bool = False) -> Tile:
    interval = f"95% interval {each.interval[0]:.2f} to {each.interval[1]:.2f}"
    return Tile(f"Speed-up of {each.name}" if named else "Speed-up", f"{each.speedup:.2f}x", interval, _tone(each))


def _accuracy_tile(each: AccuracyComparison, *, named: bool = False) -> Tile:
    metric = METRIC_NAMES.get(each.metric, each.metric)
    label = "Worst output channel" if each.metric == "divergence" else f"Change in {metric}"
    interval = sections.interval_text(each)
    return Tile(
        f"{label} of {each.name}" if named else label,
        sections.change_text(each),
        interval and f"95% interval {interval}",
        _tone(each) if named else "",
    )


def _interval_legend(floor: float | None) -> list[tuple[str, str]]:
    return [("region", "Within the margin"), *[("limit", "The gate")] * (floor is not None)]


def _tone(each: AccuracyComparison | SpeedComparison) -> str:
    return TONES[each.budget or each.verdict]


def _worst_tone(comparisons: Iterable[AccuracyComparison | SpeedComparison]) -> str:
    tones = set(map(_tone, comparisons))
    return next((tone for tone in ("bad", "doubt", "good") if tone in tones), "")
