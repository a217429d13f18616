"""Which of a classifier's outputs is scored, where several could be. The labels decide."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from halfstep.data.dataset import Batch
from halfstep.errors import UsageError
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.classification import ClassNames, guessing_rate
from halfstep.measure.figures import outputs_text
from halfstep.measure.statistics import mcnemar
from halfstep.tasks.classification import NO_CLASS, class_answer, class_outputs, names_a_class

PROBED_SCORES = 32
_MOST_PROBED = 1024
_SIGNIFICANCE = 0.01
_OVERSHOOT = 0.02
"""How far rounding may take a probability past 0 or 1."""


class Probe(NamedTuple):
    one: Batch
    """A batch of one sample."""
    outputs: Feed


def binary_threshold(scores: Sequence[np.ndarray]) -> float | None:
    """A half for probabilities and zero for logits. None if a sample has several scores."""
    if any(each.size != 1 for each in scores):
        return None
    values = np.concatenate([each.reshape(-1) for each in scores]).astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = values.min(initial=0), values.max(initial=0)
    return 0.5 if low >= -_OVERSHOOT * high and high <= 1 + _OVERSHOOT else 0.0


def scored_output(first: Feed, probes: Iterable[Probe], names: ClassNames) -> str:
    """The output that the labels bear out. If none does, the likeliest, whose score will then show that."""
    sizes = {name: first[name].size for name in class_outputs(first)}
    if len(sizes) == 1:
        return next(iter(sizes))
    named = {name for name in sizes if names_a_class(first[name])}
    labels: list[int] = []
    answers: dict[str, list[float]] = {name: [] for name in sizes}
    probes, fitting, best, counts = islice(probes, _MOST_PROBED), list(sizes), list[str](), dict[str, int]()
    while len(best) != 1:
        count = len(labels)
        for one, outputs in islice(probes, max(count, PROBED_SCORES)):
            labels.append(int(one.samples[0].label))
            for name in list(answers):
                if outputs[name].size != sizes[name]:
                    del answers[name]
                elif sizes[name] == 1 and name not in named:
                    answers[name].append(float(outputs[name].item()))
                else:
                    answers[name].append(names.class_of(class_answer(outputs[name])))
        if len(labels) == count:
            break
        counts = {name: max(max(labels) + 1 if name in named else size, 2) for name, size in sizes.items()}
        fitting = [name for name in answers if name in named or _fits(counts[name], labels, names.listed)]
        if len(fitting) < 2:
            break
        classes = {name: _as_classes(answers[name], sizes[name] == 1 and name not in named) for name in fitting}
        best = _unbeaten(classes, np.array(labels), counts)
    if len(fitting) < 2 or len(best) < 2:
        return next(iter(best if len(fitting) > 1 and best else fitting or answers or sizes))
    if len(exact := [name for name in best if counts[name] == max(labels) + 1]) == 1:
        return exact[0]
    raise UsageError(
        f"The labels fit {outputs_text(best)} about equally on {len(labels):,} samples, so it is not known which to "
        "score. Give --task FILE.py:NAME with a decode that returns the right one."
    )


def _fits(class_count: int, labels: Sequence[int], class_names: Sequence[str] | None) -> bool:
    """Labels that are counted from 1 fit, so that the metric can say what is wrong with them."""
    return len(class_names) == class_count if class_names else max(labels) - (min(labels) > 0) < class_count


def _as_classes(answers: Sequence[float], is_one_score: bool) -> np.ndarray:
    values = np.array(answers)
    if not is_one_score:
        return values.astype(int)
    return np.where(np.isnan(values), NO_CLASS, values > binary_threshold(list(values)))


def _unbeaten(classes: Mapping[str, np.ndarray], labels: np.ndarray, counts: Mapping[str, int]) -> list[str]:
    """Those that beat guessing, and that no other clearly beats. Logits, their softmax and their argmax count once."""
    distinct = {answers.tobytes(): name for name, answers in reversed(list(classes.items()))}.values()
    hits = {
        name: answers == labels
        for name, answers in classes.items()
        if name in distinct and guessing_rate(answers.tolist(), labels.tolist(), counts[name]) is None
    }

    def beats(one: np.ndarray, other: np.ndarray) -> bool:
        gained, lost = int((one > other).sum()), int((one < other).sum())
        return gained > lost and mcnemar(gained, lost) < _SIGNIFICANCE

    return [name for name, ours in hits.items() if not any(beats(theirs, ours) for theirs in hits.values())]
