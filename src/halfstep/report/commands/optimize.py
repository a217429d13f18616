"""The report of `optimize`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from halfstep.findings import counted, listed
from halfstep.report.charts import Estimate, Point, trade_off
from halfstep.report.comparisons import (
    accuracy_table,
    accuracy_tile,
    change_unit,
    changed_samples,
    speed_table,
    speed_tile,
    timing_caption,
)
from halfstep.report.document import TONES, Block, Chart, Document, Paragraph, Section, Text, Tile
from halfstep.report.layers import error_charts, every_layer, time_charts
from halfstep.report.sentences import figure, optimize_verdict, shapes_text, target_text, traffic_text
from halfstep.report.simulator import shares_table
from halfstep.results import Candidate, OptimizeResult

_NAMES_SHOWN = 4


def document(result: OptimizeResult) -> Document:
    baseline, by_name = result.candidates[0], {each.name: each for each in result.candidates}
    chosen = by_name[result.chosen]
    diagnosed = by_name[result.diagnosed] if result.diagnosed else chosen
    target, samples = target_text(result.device, result.threads), counted(result.samples, "held-out sample")
    inputs = traffic_text(result.replay) if result.replay else shapes_text(result.shapes)
    return Document(
        [optimize_verdict(result)],
        [
            *_candidates(result),
            *error_charts(diagnosed.name, result.layers, result.culprits),
            *time_charts({each.name: each.layers for each in (baseline, diagnosed, chosen)}),
            *every_layer(diagnosed.name, diagnosed.layers, result.layers, result.culprits),
            *changed_samples(chosen.eval or diagnosed.eval),
        ],
        context=f"{target}, {inputs}, {samples}",
        tone="doubt" if result.unproven else TONES[result.budget] if chosen is not baseline else "",
        tiles=list(_tiles(result, chosen)),
    )


def _tiles(result: OptimizeResult, chosen: Candidate) -> Iterator[Tile]:
    yield Tile("Chosen", chosen.name, chosen.placement or f"{figure(chosen.median_ms)} ms a call")
    if chosen.bench:
        yield speed_tile(chosen.bench)
    if chosen.eval:
        yield accuracy_tile(chosen.eval)
        yield Tile("Budget", result.budget, f"--max-drop {result.max_drop:g}", TONES[result.budget])
    if result.unproven:
        needs = f"needs about {result.samples_to_prove:,} samples, or" if result.samples_to_prove else "needs"
        yield Tile("Unproven", result.unproven, f"{needs} --no-strict", "doubt")


def _candidates(result: OptimizeResult) -> list[Block]:
    if result.candidates[0].placement:
        return [shares_table(result), Section("Accuracy", list(_accuracy(result)))]
    lead = "Bars are 95% intervals, paired with the baseline by sample and by round."
    return [Section("Accuracy against latency", [*_speed(result), *_accuracy(result)], lead)]


def _speed(result: OptimizeResult) -> Iterator[Block]:
    candidates = result.candidates
    if first := next((each.eval for each in candidates if each.eval), None):
        points = [_point(each, candidates[0], each.name == result.chosen) for each in candidates]
        yield Chart(partial(trade_off, points, -result.max_drop, change_unit(first)))
    caption = timing_caption(target_text(result.device, result.threads), result.shapes, result.replay, result.rounds)
    times = [(each.name, each.total_ms, each.median_ms, each.bench) for each in candidates]
    yield speed_table(caption, times, result.chosen)


def _point(each: Candidate, baseline: Candidate, is_chosen: bool) -> Point:
    """Latency is the baseline's over the paired speed-up, whose interval it then shares."""
    tone = "good" if is_chosen else "bad" if each.eval and each.eval.budget == "missed" else ""
    speedup, (low, high) = (each.bench.speedup, each.bench.interval) if each.bench else (1, (1, 1))
    change, interval = (each.eval.difference, each.eval.interval) if each.eval else (0, (0, 0))
    ms = baseline.median_ms
    return Point(
        Estimate(each.name, ms / speedup, (ms / high, ms / low), tone), Estimate(each.name, change, interval, tone)
    )


def _accuracy(result: OptimizeResult) -> Iterator[Block]:
    if result.candidates[0].metrics or len(result.candidates) > 1:
        caption = f"Accuracy on {counted(result.samples, 'held-out sample')}"
        scores = [(each.name, each.metrics, each.eval) for each in result.candidates]
        yield accuracy_table(caption, scores, brief=True, chosen=result.chosen)
    saved = f"Wrote {result.output}." if result.output else f"Add -o FILE to save the {result.chosen} engine."
    yield Paragraph([*_notes(result), Text(saved, only="terminal")])


def _notes(result: OptimizeResult) -> list[str]:
    """How each candidate was made, and what became of it."""
    notes = []
    for each in result.candidates[1:]:
        if each.widened:
            notes.append(f"{each.name} widens {listed(each.widened, _NAMES_SHOWN)}.")
            continue
        if each.calibrator:
            samples = counted(result.calibration_samples, "other sample")
            notes.append(f"{each.name} was calibrated by {each.calibrator} on {samples}.")
        if each.repairs:
            kinds = Counter(fix.kind for fix in each.repairs for _ in fix.tensors)
            repairs = ", ".join(f"{kind} for {counted(count, 'tensor')}" for kind, count in kinds.items())
            before, after = each.repairs[0].divergence_before, each.repairs[-1].divergence_after
            notes.append(f"Repairs cut its error there from {figure(before)}% to {figure(after)}%: {repairs}.")
    if result.chosen != result.candidates[0].name:
        losers: dict[str, list[str]] = {}
        for each in result.candidates[1:]:
            if each.name != result.chosen:
                losers.setdefault(each.reason, []).append(each.name)
        notes += [f"{'Each of ' * (len(names) > 1)}{', '.join(names)} {reason}." for reason, names in losers.items()]
    if result.plans_scored > 1:
        notes.append(f"{result.plans_scored} plans were held against the budget.")
    if result.timings_cached:
        notes.append("The times are those in the timing cache.")
    return notes
