"""Which output holds a classifier's scores, and what a single score means."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.dataset import Batch
from halfstep.errors import UsageError
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.classification import NO_CLASS, guessing_rate, predicted_class
from halfstep.measure.figures import outputs_text
from halfstep.measure.statistics import mcnemar

PROBED_SCORES = 32
_MOST_PROBED = 1024
_SIGNIFICANCE = 0.01
_OVERSHOOT = 0.02
"""How far rounding may take a probability past 0 or 1."""
_USUAL_NAMES = re.compile("logit|prob|score|softmax", re.IGNORECASE)


class Probe(NamedTuple):
    one: Batch
    """A batch of one sample."""
    outputs: Feed


def rows_of_scores(outputs: Feed) -> dict[str, int]:
    """The float outputs that are one row of numbers, with their lengths. The likeliest to be scores comes first."""
    rows = {name: value for name, value in outputs.items() if is_float(value.dtype) and value.squeeze().ndim <= 1}

    def unlikeliness(name: str) -> tuple[bool, ...]:
        is_one_token = rows[name].ndim > 2
        return rows[name].size == 1, is_one_token, not _USUAL_NAMES.search(name)

    return {name: rows[name].size for name in sorted(rows, key=unlikeliness) if rows[name].size}


def binary_threshold(scores: Sequence[np.ndarray]) -> float | None:
    """A half for probabilities and zero for logits. None if a sample has several scores."""
    if any(each.size != 1 for each in scores):
        return None
    values = np.concatenate([each.reshape(-1) for each in scores]).astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = values.min(initial=0), values.max(initial=0)
    return 0.5 if low >= -_OVERSHOOT * high and high <= 1 + _OVERSHOOT else 0.0


def scored_output(rows: Mapping[str, int], probes: Iterable[Probe], class_names: Sequence[str] | None) -> str:
    """The row that the labels bear out. If none does, the likeliest, whose score will then show that."""
    if len(rows) == 1:
        return next(iter(rows))
    labels: list[int] = []
    answers: dict[str, list[float]] = {name: [] for name in rows}
    probes, fitting, best = islice(probes, _MOST_PROBED), list(rows), list[str]()
    while len(best) != 1:
        count = len(labels)
        for one, outputs in islice(probes, max(count, PROBED_SCORES)):
            labels.append(int(one.samples[0].label))
            for name in list(answers):
                if (row := outputs[name].reshape(-1)).size != rows[name]:
                    del answers[name]
                else:
                    answers[name].append(float(row[0]) if row.size == 1 else predicted_class(row))
        if len(labels) == count:
            break
        fitting = [name for name in answers if _fits(max(rows[name], 2), labels, class_names)]
        if len(fitting) < 2:
            break
        classes = {name: _as_classes(answers[name], rows[name]) for name in fitting}
        best = _unbeaten(classes, np.array(labels), rows)
    if len(fitting) < 2 or len(best) < 2:
        return next(iter(best if len(fitting) > 1 and best else fitting or answers or rows))
    if len(exact := [name for name in best if max(rows[name], 2) == max(labels) + 1]) == 1:
        return exact[0]
    raise UsageError(
        f"The labels fit {outputs_text(best)} about equally on {len(labels):,} samples, so it is not known which to "
        "score. Give --task FILE.py:NAME with a decode that returns the right one."
    )


def _fits(class_count: int, labels: Sequence[int], class_names: Sequence[str] | None) -> bool:
    """Labels that are counted from 1 fit, so that the metric can say what is wrong with them."""
    return len(class_names) == class_count if class_names else max(labels) - (min(labels) > 0) < class_count


def _as_classes(answers: Sequence[float], length: int) -> np.ndarray:
    values = np.array(answers)
    if length > 1:
        return values.astype(int)
    return np.where(np.isnan(values), NO_CLASS, values > binary_threshold(list(values)))


def _unbeaten(classes: Mapping[str, np.ndarray], labels: np.ndarray, lengths: Mapping[str, int]) -> list[str]:
    """Those that beat guessing, and that no other clearly beats. Logits and their softmax count once."""
    distinct = {answers.tobytes(): name for name, answers in reversed(list(classes.items()))}.values()
    hits = {
        name: answers == labels
        for name, answers in classes.items()
        if name in distinct and guessing_rate(answers.tolist(), labels.tolist(), max(lengths[name], 2)) is None
    }

    def beats(one: np.ndarray, other: np.ndarray) -> bool:
        gained, lost = int((one > other).sum()), int((one < other).sum())
        return gained > lost and mcnemar(gained, lost) < _SIGNIFICANCE

    return [name for name, ours in hits.items() if not any(beats(theirs, ours) for theirs in hits.values())]
