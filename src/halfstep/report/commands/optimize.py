"""The report of `optimize`."""

from collections.abc import Iterator
from functools import partial

from halfstep.findings import counted
from halfstep.report.candidates import how_it_was_made, optimize_verdict, precision_text, why_it_lost
from halfstep.report.charts import Estimate, Point, trade_off
from halfstep.report.comparisons import (
    accuracy_table,
    accuracy_tile,
    as_tabled,
    change_estimate,
    change_unit,
    changed_samples,
    speed_table,
    speed_tile,
    timing_caption,
)
from halfstep.report.document import TONES, Block, Chart, Document, Paragraph, Section, Tile
from halfstep.report.layers import error_charts, every_layer, numbered_alike, time_charts
from halfstep.report.sentences import figure, shapes_text, target_text, traffic_text
from halfstep.report.simulator import shares_table
from halfstep.results import Candidate, OptimizeResult


def document(result: OptimizeResult) -> Document:
    baseline, by_name = result.candidates[0], {each.name: each for each in result.candidates}
    chosen = by_name[result.chosen]
    diagnosed = by_name[result.diagnosed] if result.diagnosed else chosen
    target, samples = target_text(result.device, result.threads), counted(result.samples, "held-out sample")
    inputs = traffic_text(result.replay) if result.replay else shapes_text(result.shapes)
    errors = numbered_alike(result.layers, diagnosed.layers)
    written = f"Wrote {result.output}: an engine in {precision_text(chosen)}."
    return Document(
        [optimize_verdict(result)],
        [
            *_candidates(result),
            *_choice(result, chosen),
            *error_charts(diagnosed.name, errors, result.culprits),
            *time_charts({each.name: each.layers for each in (baseline, diagnosed, chosen)}),
            *every_layer(diagnosed.name, diagnosed.layers, errors, result.culprits),
            *changed_samples(chosen.eval or diagnosed.eval),
        ],
        context=f"{target}, {inputs}, {samples}",
        tone="doubt" if result.unproven else TONES[result.budget] if chosen is not baseline else "",
        tiles=list(_tiles(result, chosen)),
        written=[written if result.output else "No engine was written, as -o was not given."],
    )


def _tiles(result: OptimizeResult, chosen: Candidate) -> Iterator[Tile]:
    yield Tile("Chosen", chosen.name, chosen.placement or f"{figure(chosen.median_ms)} ms a call")
    if chosen.bench:
        yield speed_tile(chosen.bench)
    if chosen.eval:
        yield accuracy_tile(chosen.eval)
        yield Tile("Accuracy budget", result.budget, f"--max-drop {result.max_drop:g}", TONES[result.budget])
    if result.unproven:
        needs = f"needs about {result.samples_to_prove:,} samples, or" if result.samples_to_prove else "needs"
        yield Tile("Unproven", result.unproven, f"{needs} --no-strict", "doubt")


def _candidates(result: OptimizeResult) -> list[Block]:
    if result.candidates[0].placement:
        return [shares_table(result), Section("Accuracy", list(_accuracy(result)))]
    lead = "Bars are 95% intervals. All the engines were timed in turns, and scored on the same samples."
    return [Section("Accuracy against speed", [*_speed(result), *_accuracy(result)], lead)]


def _speed(result: OptimizeResult) -> Iterator[Block]:
    candidates = result.candidates
    if first := next((each.eval for each in candidates if each.eval), None):
        points = [_point(each, each.name == result.chosen) for each in candidates]
        limit, is_ceiling = as_tabled(-result.max_drop, first), as_tabled(-1, first) > 0
        yield Chart(partial(trade_off, points, limit, is_ceiling, change_unit(first)))
    caption = timing_caption(target_text(result.device, result.threads), result.shapes, result.replay, result.rounds)
    times = [(each.name, each.total_ms, each.median_ms, each.bench) for each in candidates]
    yield speed_table(caption, times, result.chosen)


def _point(each: Candidate, is_chosen: bool) -> Point:
    """At the figures in its rows of the tables. The label names a fault that its place does not show."""
    accuracy, speed = each.eval, each.bench
    tone = "good" if is_chosen else "bad" if accuracy and accuracy.budget == "missed" else ""
    change = change_estimate(accuracy, tone) if accuracy else Estimate(each.name, 0, (0, 0), tone)
    if accuracy and (accuracy.ruined or accuracy.overflows or accuracy.unchecked):
        change = change._replace(name=f"{each.name} {each.reason}")
    speedup, interval = (speed.speedup, speed.interval) if speed else (1, (1, 1))
    return Point(Estimate(each.name, speedup, interval, tone), change)


def _accuracy(result: OptimizeResult) -> Iterator[Block]:
    if result.candidates[0].metrics or len(result.candidates) > 1:
        caption = f"Accuracy on {counted(result.samples, 'held-out sample')}"
        scores = [(each.name, each.metrics, each.eval) for each in result.candidates]
        yield accuracy_table(caption, scores, brief=True, chosen=result.chosen)


def _choice(result: OptimizeResult, chosen: Candidate) -> Iterator[Section]:
    lost = [why_it_lost(each, result) for each in result.candidates[1:] if each is not chosen]
    notes = [*how_it_was_made(chosen, result)]
    notes += [
        f"{each.message} {each.advice}" for each in result.findings if each.code == "not-exportable" and chosen.eval
    ]
    if result.timings_cached:
        notes.append("The times are those in the timing cache.")
    if lost:
        yield Section("The engines that were not chosen", [Paragraph(lost)])
    if notes:
        yield Section(f"About {chosen.name}", [Paragraph(notes)])
