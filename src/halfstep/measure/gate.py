"""What must hold before a gate or a choice means anything: something to judge, and a baseline that is right itself."""

from contextlib import suppress

from halfstep.arguments.checks import check_amount
from halfstep.data.dataset import Dataset
from halfstep.errors import DataError, UsageError
from halfstep.findings import Finding
from halfstep.measure.accuracy.evaluation import Evaluation, Scoring, evaluate
from halfstep.measure.named_engines import NamedEngine

_LOW = {"top1": ("top-1", 15.0), "map": ("mAP", 5.0)}
"""Scores that beat guessing, but that few working models have."""
_FEWEST_FOR_LOW = 10
_FIRST_LOOK = 32
_PREPROCESSING = "the preprocessing is not the model's (--task, --resize, --mean, --std, --channel-order, --layout)"
_CAUSES = {
    "top1": (
        _PREPROCESSING,
        "the labels number the classes in another order than the model, or are in another order than the samples",
        "the model's weights are not the trained ones",
    ),
    "map": (
        "the class map is wrong, so the model's classes are not the labels' category ids",
        "--task decodes another kind of detector",
        _PREPROCESSING,
        "the labels are of other images, or their boxes are not x, y, width and height in pixels",
    ),
    "miou": (_PREPROCESSING, "the masks number the classes in another order than the model, or are of other images"),
    "perplexity": ("the tokenizer is not the model's", "the model's weights are not the trained ones"),
    "divergence": (_PREPROCESSING, "the samples hold NaN", "the model's weights hold NaN"),
}

_OTHER_CAUSES = (
    "the labels are in another order than the samples",
    "the task's decode or score does not fit the model",
    "the samples are not prepared as the model expects",
)


def check_gate(option: str, threshold: float | None, engines: int) -> None:
    """A gate with nothing to judge would pass silently."""
    check_amount(option, threshold)
    if threshold is not None and engines < 2:
        raise UsageError(f"{option} judges engines against the first. Give the baseline and at least one more.")


def check_baseline(evaluation: Evaluation) -> None:
    """Beside a baseline that only guesses, a ruined engine would look right."""
    if evaluation.baseline_fault:
        raise DataError(f"{_fault(evaluation)}, so it can prove nothing about another engine. {_causes(evaluation)}")


def check_baseline_early(baseline: NamedEngine, dataset: Dataset, scoring: Scoring) -> None:
    """Before a long search. `dataset` is shuffled, and all of it is scored only if its first samples look wrong."""
    with suppress(DataError):  # A few images may hold no objects to score.
        if not evaluate([baseline], dataset.subset(range(min(_FIRST_LOOK, len(dataset)))), scoring).baseline_fault:
            return
    check_baseline(evaluate([baseline], dataset, scoring))


def doubt_baseline(evaluation: Evaluation) -> list[Finding]:
    fault = _fault(evaluation)
    message = f"{fault}, so no engine can lose much against it."
    return [Finding("low-baseline", message, _causes(evaluation))] if fault else []


def _fault(evaluation: Evaluation) -> str:
    baseline = evaluation.engines[0]
    if evaluation.baseline_fault:
        return f"{baseline.name} itself {evaluation.baseline_fault}"
    for key, (title, lowest) in _LOW.items():
        if evaluation.samples >= _FEWEST_FOR_LOW and baseline.metrics.get(key, lowest) < lowest:
            return f"{baseline.name} itself scores only {baseline.metrics[key]:.2f}% {title}"
    return ""


def _causes(evaluation: Evaluation) -> str:
    metric = next(iter(evaluation.engines[0].metrics), "divergence")
    return f"Likely causes: {'; '.join(_CAUSES.get(metric, _OTHER_CAUSES))}."
