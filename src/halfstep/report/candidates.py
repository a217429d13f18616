"""The candidates of `optimize` in words: what each is, how it was made, and why it won or lost."""

from collections.abc import Iterator

from halfstep.findings import counted, listed
from halfstep.measure.figures import AccuracyComparison
from halfstep.report.sentences import (
    budget_text,
    cannot_compare,
    change_text,
    error_text,
    is_blind,
    target_text,
    traffic_text,
    way_out,
    why_unproven,
)
from halfstep.results import Candidate, OptimizeResult

_NAMES_SHOWN = 4


def optimize_verdict(result: OptimizeResult) -> str:
    baseline, *rivals = result.candidates
    by_name = {each.name: each for each in result.candidates}
    chosen, runner_up = by_name[result.chosen], by_name.get(result.unproven or "")
    if chosen.eval:
        proof = "met" if result.budget == "met" else f"unproven: {why_unproven(chosen.eval)}"
        verdict = (
            f"Ship {_introduced(chosen)}: it {_gain(chosen)}, and "
            f"{change_text(chosen.eval)}. The {budget_text(result.max_drop, chosen.eval)} is {proof}."
        )
    else:
        verdict = f"Keep {_introduced(baseline)}: {_REASONS.get(baseline.reason, baseline.reason)}."
        if blind := next((each.eval for each in rivals if each.eval and is_blind(each.eval)), None):
            verdict = f"{cannot_compare(blind)} {verdict}"
    if runner_up and runner_up.eval:
        verdict += (
            f" {_introduced(runner_up)} {_gain(runner_up)}, and {change_text(runner_up.eval)}, but the "
            f"{budget_text(result.max_drop, runner_up.eval)} is unproven on "
            f"{counted(result.samples, 'held-out sample')}{way_out(runner_up.eval, 'takes')}"
        )
    if result.replay:
        verdict += f" Speed is the total time for {traffic_text(result.replay)}, first calls counted."
    return verdict


_REASONS = {
    "nothing faster is within the budget": "nothing faster is accurate enough",
    "nothing faster is proven to be within the budget": "nothing faster is proven to be accurate enough",
    "is all that is within the budget": "nothing else is accurate enough",
    "is all that is proven to be within the budget": "nothing else is proven to be accurate enough",
    "nothing narrow is faster": "no lower precision is faster",
    "no layer can be made narrower": "no layer can take a lower precision",
    "there was no time to try another": "--time-limit left too little time to try another",
    "is no safer than a plan that failed": "was passed over, as it has as much error on the calibration data as a "
    "faster engine that failed",
}
"""A candidate's `reason` is a JSON value in the search's own terms."""


def evidence_summary(result: OptimizeResult) -> str:
    """What a chosen engine stores of its report."""
    where = target_text(result.device, result.threads)
    return f"{optimize_verdict(result)} Measured on {where}, with {counted(result.samples, 'held-out sample')}."


def precision_text(candidate: Candidate) -> str:
    """What its name stands for, such as `int8+rows+2xfp32`."""
    if candidate.name == "original":
        return "the model's own precisions"
    precision, *parts = candidate.name.split("+")
    extras = ["more scales found for each row at run time"] * ("rows" in parts)
    if candidate.widened:
        extras.append(f"{counted(len(candidate.widened), 'layer')} in {parts[-1].partition('x')[2].upper()}")
    return f"{precision.upper()} with {' and '.join(extras)}" if extras else precision.upper()


def how_it_was_made(candidate: Candidate, result: OptimizeResult) -> Iterator[str]:
    if candidate.calibrator:
        samples = counted(result.calibration_samples, "sample")
        yield f"{candidate.name} was calibrated ({candidate.calibrator}) on {samples}, and scored on others."
    tensors: dict[str, set[str]] = {}
    for repair in candidate.repairs:
        tensors.setdefault(repair.in_words, set()).update(repair.tensors)
    if tensors:
        changes = "; ".join(f"{counted(len(names), 'tensor')} got {words}" for words, names in tensors.items())
        yield f"To lower its error, {changes}."
    if candidate.widened:
        yield f"In {candidate.name}, these layers keep a higher precision: {listed(candidate.widened, _NAMES_SHOWN)}."


def why_it_lost(candidate: Candidate, result: OptimizeResult) -> str:
    """With the figure that decided it, and its cause if that was looked for."""
    reason, speed, accuracy = candidate.reason, candidate.bench, candidate.eval
    if speed and speed.verdict != "faster":
        detail = f", at {speed.speedup:.2f}x the speed of {speed.baseline}"
    elif accuracy and reason.endswith("the budget"):
        return f"{_introduced(candidate)} {_over_budget(accuracy, result.max_drop)}.{_cause(candidate, result)}"
    else:
        detail = (
            f": {why_unproven(accuracy)}" if accuracy and accuracy.unchecked and reason == "cannot be compared" else ""
        )
    return f"{_introduced(candidate)} {_REASONS.get(reason, reason)}{detail}.{_cause(candidate, result)}"


def _over_budget(accuracy: AccuracyComparison, max_drop: float) -> str:
    budget = budget_text(max_drop, accuracy)
    if accuracy.budget == "missed":
        return f"misses the {budget}: {change_text(accuracy)}"
    return f"is not proven to meet the {budget}: {change_text(accuracy)}"


def _cause(candidate: Candidate, result: OptimizeResult) -> str:
    if candidate.name != result.diagnosed or not (candidate.eval and candidate.eval.budget == "missed"):
        return ""
    if result.culprits:
        worst = result.culprits[0]
        return f" The error comes most from {f'the tensor {worst.tensor!r}' if worst.tensor else worst.nodes[0]}."
    largest = max(result.layers, key=lambda each: each.effect or 0, default=None)
    if not (largest and largest.effect):
        return ""
    return (
        f" No single layer stands out: the worst, {largest.name}, makes an error of {error_text(largest.effect)} in a "
        "typical output channel."
    )


def _introduced(candidate: Candidate) -> str:
    meaning = precision_text(candidate)
    return candidate.name if meaning == candidate.name.upper() else f"{candidate.name} ({meaning})"


def _gain(candidate: Candidate) -> str:
    if candidate.bench:
        return f"is {candidate.bench.speedup:.2f}x as fast as {candidate.bench.baseline}"
    return f"keeps {candidate.placement}"
