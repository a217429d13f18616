"""The report of `eval`."""

from collections.abc import Iterator

from halfstep.findings import counted
from halfstep.measure.figures import AccuracyComparison, outputs_text
from halfstep.report.comparisons import (
    CHANNEL_ERROR,
    MOST_TILES,
    accuracy_table,
    accuracy_tile,
    as_tabled,
    change_estimate,
    change_unit,
    changed_samples,
    interval_chart,
    tone_of,
)
from halfstep.report.document import Block, Document, Section, Table, Tile, worst_tone
from halfstep.report.sentences import (
    amount_text,
    budget_text,
    cannot_compare,
    change_text,
    figure,
    is_blind,
    metric_name,
    metric_text,
    per_cent,
    way_out,
    why_unproven,
)
from halfstep.results import EvalResult


def document(result: EvalResult) -> Document:
    first, comparisons = result.engines[0], result.comparisons
    scores = [Tile(metric_name(name), metric_text(name, value), first.name) for name, value in first.metrics.items()]
    return Document(
        _verdicts(result),
        [
            Section("Accuracy", list(_accuracy(result))),
            *(section for each in comparisons for section in changed_samples(each)),
        ],
        context=counted(result.samples, "sample"),
        tone=worst_tone(each.budget or each.verdict for each in comparisons),
        tiles=[*scores, *(accuracy_tile(each, named=True) for each in comparisons)][:MOST_TILES],
    )


def _accuracy(result: EvalResult) -> Iterator[Block]:
    first, comparisons = result.engines[0], result.comparisons
    if comparisons:
        gate = None if result.max_drop is None else as_tabled(-result.max_drop, comparisons[0])
        estimates = [change_estimate(each, tone_of(each)) for each in comparisons]
        yield interval_chart(change_unit(comparisons[0]), estimates, 0, result.margin, gate, "")
    repeats = f" ({counted(result.duplicates, 'duplicate')} left out)" if result.duplicates else ""
    pairs = zip(result.engines, [None, *comparisons], strict=True)
    yield accuracy_table(
        f"Accuracy on {counted(result.samples, 'sample')}{repeats}",
        [(engine.name, engine.metrics, each) for engine, each in pairs],
        only=None if comparisons or repeats else "html",
    )
    if comparisons and first.metrics:
        is_classifier = "top1" in first.metrics  # The others' agreement is in the table above.
        rows = [
            [each.name, per_cent(each.agreement if is_classifier else None), f"{figure(each.divergence)}%"]
            for each in comparisons
        ]
        headers = ["Engine", ">Same class", ">Worst channel"]
        yield Table(f"Outputs against {first.name}", headers, rows, footnotes=[CHANNEL_ERROR], only="terminal")


def _verdicts(result: EvalResult) -> list[str]:
    if not result.comparisons:
        (engine,) = result.engines
        scores = " and ".join(
            f"{metric_text(name, value)} {metric_name(name)}" for name, value in engine.metrics.items()
        )
        return [f"{engine.name} scores {scores} on {counted(result.samples, 'sample')}."]
    return [_accuracy_verdict(each, result.margin) + _accuracy_gate(each, result) for each in result.comparisons]


def _accuracy_verdict(comparison: AccuracyComparison, margin: float) -> str:
    name, baseline, change = comparison.name, comparison.baseline, change_text(comparison)
    if is_blind(comparison):
        return cannot_compare(comparison)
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
        return f"{name} is the same as {baseline}, to within {amount_text(margin, comparison)}: {change}."
    if comparison.metric == "divergence":
        return f"{name} departs from {baseline}, which without labels counts as worse: {change}."
    return f"{name} is {comparison.verdict} than {baseline}: {change}."


def _accuracy_gate(comparison: AccuracyComparison, result: EvalResult) -> str:
    if not comparison.budget:
        return ""
    subject = f" The {budget_text(result.max_drop or 0, comparison)}"
    if is_blind(comparison):
        return f"{subject} cannot be checked, and counts as missed."
    if comparison.budget != "unproven":
        return f"{subject} is {comparison.budget}."
    ending = way_out(comparison, "passes") if result.strict else f": {why_unproven(comparison)}."
    return f"{subject} is unproven{ending}"
