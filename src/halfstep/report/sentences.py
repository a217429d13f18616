"""Numbers and verdicts in words."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from halfstep.findings import PASTE, counted
from halfstep.measure.figures import AccuracyComparison, EngineSpeed, SpeedComparison, outputs_text
from halfstep.results import (
    BenchResult,
    Candidate,
    DiffResult,
    EvalResult,
    InspectResult,
    OptimizeResult,
)

METRIC_NAMES = {"top1": "top-1", "top5": "top-5", "map": "mAP"}
_NAMES_SHOWN = 4
_RUINED = 9999


def figure(value: float) -> str:
    """Three significant digits, and no exponent unless the value is tiny or huge."""
    if value == 0 or not 1e-4 <= abs(value) < 1e9:
        return f"{value:.2g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def points(value: float) -> str:
    """With its sign, and enough digits to tell a bound near zero from zero."""
    return f"{value:+.2f}" if abs(value) >= 0.005 else f"{value:+.1g}" if value else "0.00"


def shape_text(shape: Sequence[int | str] | None) -> str:
    if not shape:
        return "any shape" if shape is None else "scalar"
    return ("x" if all(isinstance(size, int) for size in shape) else " x ").join(map(str, shape))


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())


def target_text(device: str, threads: int) -> str:
    return f"{device} with {counted(threads, 'thread')}" if device == "cpu" else device


def throughput_range(engine: EngineSpeed) -> str:
    return " to ".join(map(figure, engine.throughput_interval or ()))


def callers_text(result: BenchResult) -> str:
    first = result.engines[0]
    if not result.streams:
        return target_text(first.device, first.threads)
    each = f" of {counted(first.threads, 'thread')}" if first.device == "cpu" else ""
    return f"{first.device} with {counted(result.streams, 'stream')}{each}"


def bench_verdicts(result: BenchResult) -> list[str]:
    if not result.comparisons:
        (engine,) = result.engines
        if engine.throughput_interval:
            return [
                f"{engine.name} gives {counted(result.streams or 1, 'stream')} {figure(engine.throughput)} samples/s "
                f"in all (95% interval {throughput_range(engine)}), at {figure(engine.median_ms)} ms a call."
            ]
        return [f"{engine.name} takes {figure(engine.median_ms)} ms a call: {figure(engine.throughput)} samples/s."]
    return [_speed_verdict(each, result.margin) + _speed_gate(each, result) for each in result.comparisons]


def eval_verdicts(result: EvalResult) -> list[str]:
    if not result.comparisons:
        (engine,) = result.engines
        scores = " and ".join(f"{value:.2f}% {METRIC_NAMES.get(name, name)}" for name, value in engine.metrics.items())
        return [f"{engine.name} scores {scores} on {counted(result.samples, 'sample')}."]
    return [_accuracy_verdict(each, result.margin) + _accuracy_gate(each, result) for each in result.comparisons]


def optimize_verdict(result: OptimizeResult) -> str:
    baseline, *rivals = result.candidates
    by_name = {each.name: each for each in result.candidates}
    chosen, runner_up = by_name[result.chosen], by_name.get(result.unproven or "")
    if chosen.eval:
        proof = "met" if result.budget == "met" else f"unproven: {_doubt(chosen.eval)}"
        verdict = (
            f"Ship {chosen.name}: it {_gain(chosen)}, and "
            f"{_change(chosen.eval)}. The {_budget(result.max_drop, chosen.eval)} is {proof}."
        )
    else:
        details = "" if runner_up else "; ".join(f"{rival.name} {rival.reason}" for rival in rivals)
        verdict = f"Keep {baseline.name}: {baseline.reason}{f' ({details})' if details else ''}."
        if blind := next((each.eval for each in rivals if each.eval and _is_blind(each.eval)), None):
            verdict = f"{_cannot_compare(blind)} {verdict}"
    if runner_up and runner_up.eval:
        verdict += (
            f" {runner_up.name} {_gain(runner_up)}, and {_change(runner_up.eval)}, but the "
            f"{_budget(result.max_drop, runner_up.eval)} is unproven on {counted(result.samples, 'held-out sample')}"
            f"{_way_out(runner_up.eval, 'takes')}"
        )
    return verdict


def _gain(candidate: Candidate) -> str:
    if candidate.dla_share is not None:
        return f"keeps {candidate.dla_share:.0f}% of the arithmetic on the DLA"
    return f"is {candidate.bench.speedup:.2f}x as fast as {candidate.bench.baseline}" if candidate.bench else ""


def diff_verdict(result: DiffResult) -> str:
    outputs = result.outputs
    b, a = outputs.name, outputs.baseline
    if outputs.incomparable and not result.culprits:
        scores = "" if outputs.metric == "divergence" else f" Against the labels, {_change(outputs)}."
        return _cannot_compare(outputs) + scores
    if not outputs.divergence:
        return f"{b} gives the same outputs as {a} on {counted(result.samples, 'sample')}."
    if outputs.metric == "divergence" and math.isfinite(outputs.divergence):
        change = (
            f"a typical output channel is off by {figure(outputs.mean_divergence)}%, "
            f"and the worst by {figure(outputs.divergence)}%"
        )
    else:
        change = _change(outputs)
    if any(engine.precision == "saved" for engine in result.engines):
        return f"{b} against {a}: {change}."
    if not result.layers:
        return f"The layers of {a} and {b} cannot be aligned. At the outputs, {change}."
    if not result.culprits:
        return f"No layer of {b} stands out against {a}: {change}."
    worst = result.culprits[0]
    place = f"at {' and '.join(worst.nodes[:2])}" if worst.nodes else f"at its input '{worst.tensor}'"
    return f"{b} departs from {a} most {place} ({worst.code}): {change}."


def search_notes(result: OptimizeResult) -> list[str]:
    """How each candidate was made, and what became of it."""
    notes = []
    for each in result.candidates[1:]:
        if each.widened:
            more = f" and {len(each.widened) - _NAMES_SHOWN} more" if len(each.widened) > _NAMES_SHOWN else ""
            notes.append(f"{each.name} widens {', '.join(each.widened[:_NAMES_SHOWN])}{more}.")
            continue
        if each.calibrator:
            samples = counted(result.calibration_samples, "other sample")
            notes.append(f"{each.name} was calibrated by {each.calibrator} on {samples}.")
        if each.repairs:
            repairs = ", ".join(f"{fix.kind} for {counted(len(fix.tensors), 'tensor')}" for fix in each.repairs)
            before, after = each.repairs[0].divergence_before, each.repairs[-1].divergence_after
            notes.append(f"Repairs cut its divergence there from {figure(before)}% to {figure(after)}%: {repairs}.")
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


def split_advice(advice: str) -> tuple[str, str]:
    """The words, and the code to paste if there is any."""
    words, lead_in, code = advice.partition(PASTE)
    return words + lead_in.rstrip(), code


def error_text(per_cent: float | None) -> str:
    if per_cent is None:
        return ""
    if not per_cent < _RUINED:
        return "ruined" if math.isfinite(per_cent) else "not finite"
    return f"{figure(per_cent)}%" if per_cent >= 0.01 else "<0.01%" if per_cent else "0"


def evidence_summary(result: OptimizeResult) -> str:
    where = target_text(result.device, result.threads)
    return f"{optimize_verdict(result)} Measured on {where}, with {counted(result.samples, 'held-out sample')}."


def inspect_verdict(result: InspectResult, subject: str) -> str:
    precisions = Counter(layer.precision for layer in result.layers)
    split = ", ".join(
        f"{count if len(precisions) > 1 else 'all'} in {precision}" for precision, count in precisions.most_common()
    )
    segments = sum(layer.backend == "onnxruntime" for layer in result.layers)
    sets_its_own = result.precision == "fp32" and precisions.keys() - {"fp32"}
    origin = "keeps the model's own precisions" if sets_its_own else f"is built for {result.precision}"
    return (
        f"{subject} {origin} and runs on {target_text(result.device, result.threads)} as "
        f"{counted(len(result.layers), 'layer')}{f' ({split})' if split else ''}."
        + (f" ONNX Runtime runs {segments} of them." if segments else "")
    )


def _speed_verdict(comparison: SpeedComparison, margin: float) -> str:
    name, baseline, (low, high) = comparison.name, comparison.baseline, comparison.interval
    ratio = f"{comparison.speedup:.2f}x the speed (95% interval {low:.2f} to {high:.2f})"
    if comparison.verdict == "undecided":
        rounds = None if comparison.budget == "unproven" else comparison.rounds_to_settle
        settle = f" About {rounds:,} rounds would settle it (--rounds {rounds})." if rounds else ""
        return f"It is undecided whether {name} is faster than {baseline}: {ratio}.{settle}"
    if comparison.verdict == "same":
        return f"{name} has the same speed as {baseline}, to within {margin:g}%: {ratio}."
    return f"{name} is {comparison.verdict} than {baseline}: {ratio}."


def _accuracy_verdict(comparison: AccuracyComparison, margin: float) -> str:
    name, baseline, change = comparison.name, comparison.baseline, _change(comparison)
    if _is_blind(comparison):
        return _cannot_compare(comparison)
    if comparison.overflows:
        return f"{name} overflows FP16 on these samples, where {baseline} runs."
    if comparison.ruined:
        how = "gives NaN or infinity in" if comparison.non_finite else "ruins"
        scores = "" if comparison.metric == "divergence" else f", and {change}"
        return f"{name} {how} {outputs_text(comparison.ruined)}{scores}."
    if comparison.verdict == "undecided":
        samples = None if comparison.budget == "unproven" else comparison.samples_to_settle
        settle = f" About {samples:,} samples would settle it." if samples else ""
        return f"It is undecided whether {name} differs from {baseline}: {change}.{settle}"
    if comparison.verdict == "same":
        return f"{name} is the same as {baseline}, to within {_amount(margin, comparison)}: {change}."
    if comparison.metric == "divergence":
        return f"{name} departs from {baseline}, which without labels counts as worse: {change}."
    return f"{name} is {comparison.verdict} than {baseline}: {change}."


def _change(comparison: AccuracyComparison) -> str:
    low, high = comparison.interval
    if comparison.metric != "divergence":
        metric = METRIC_NAMES.get(comparison.metric, comparison.metric)
        return (
            f"{metric} changes by {points(comparison.difference)} points (95% interval {points(low)} to {points(high)})"
        )
    if comparison.overflows:
        return "it overflows FP16"
    if math.isinf(comparison.divergence):
        return "some of its outputs are not finite or have another shape"
    if not comparison.divergence:
        return "the outputs are identical"
    interval = f"95% interval {figure(abs(high))} to {figure(abs(low))}"
    return f"its worst output channel is off by {figure(comparison.divergence)}% ({interval})"


def _amount(value: float, comparison: AccuracyComparison) -> str:
    return f"{value:g}%" if comparison.metric == "divergence" else f"{value:g} point{'' if value == 1 else 's'}"


def _budget(max_drop: float, comparison: AccuracyComparison) -> str:
    return f"budget of {_amount(max_drop, comparison)}"


def _is_blind(comparison: AccuracyComparison) -> bool:
    """Whether the figures say nothing, as there are only outputs to go by, and those cannot be compared."""
    return comparison.metric == "divergence" and bool(comparison.unchecked) and comparison.budget != "unproven"


def _cannot_compare(comparison: AccuracyComparison) -> str:
    return (
        f"{comparison.name} cannot be compared with {comparison.baseline} in {outputs_text(comparison.incomparable)}: "
        f"{comparison.obstacle}."
    )


def _doubt(comparison: AccuracyComparison) -> str:
    if comparison.unchecked:
        return f"{outputs_text(comparison.unchecked)} cannot be compared, as {comparison.obstacle}"
    return "the estimate is inside it, but the interval is not"


def _way_out(comparison: AccuracyComparison, verb: str) -> str:
    """The end of a sentence that calls a budget unproven, and what to do then."""
    if comparison.unchecked:
        return f": {_doubt(comparison)}. --no-strict {verb} it now."
    count = f"About {comparison.samples_to_prove:,}" if comparison.samples_to_prove else "Only more"
    return f". {count} samples would settle it, and --no-strict {verb} it now."


def _accuracy_gate(comparison: AccuracyComparison, result: EvalResult) -> str:
    if not comparison.budget:
        return ""
    subject = f" The {_budget(result.max_drop or 0, comparison)}"
    if _is_blind(comparison):
        return f"{subject} cannot be checked, and counts as missed."
    if comparison.budget != "unproven":
        return f"{subject} is {comparison.budget}."
    return f"{subject} is unproven" + (_way_out(comparison, "passes") if result.strict else f": {_doubt(comparison)}.")


def _speed_gate(comparison: SpeedComparison, result: BenchResult) -> str:
    if not comparison.budget:
        return ""
    gate = f" The required speed-up of {result.min_speedup or 0:g}x is {comparison.budget}."
    if comparison.budget == "unproven" and result.strict:
        rounds = comparison.rounds_to_prove
        count = f"About {rounds:,} rounds (--rounds {rounds})" if rounds else "Only more rounds"
        gate += f" {count} would settle it, and --no-strict passes it now."
    return gate
