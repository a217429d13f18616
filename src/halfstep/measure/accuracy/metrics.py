"""Which metric a model's outputs and labels call for, and which outputs it reads."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.coco import Annotations
from halfstep.data.dataset import Batch, Dataset
from halfstep.errors import DataError, UsageError
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.classification import NO_CLASS, Classification, guessing_rate, predicted_class
from halfstep.measure.accuracy.detection import Detection
from halfstep.measure.figures import outputs_text
from halfstep.measure.statistics import Change, mcnemar
from halfstep.tasks.classification import PLAIN_IMAGES
from halfstep.tasks.task import Decoded, Detections, Task

_PROBED_SCORES = 32
_MOST_PROBED = 1024
_SIGNIFICANCE = 0.01
_OVERSHOOT = 0.02
"""How far rounding may take a probability past 0 or 1."""
_USUAL_NAMES = re.compile("logit|prob|score|softmax", re.IGNORECASE)


class Probe(NamedTuple):
    one: Batch
    """A batch of one sample."""
    outputs: Feed


class Metric(Protocol):
    """One engine's score against labels. To add a kind, implement this and name it in `interpret`."""

    name: str
    """The key of `values` that verdicts and budgets go by."""

    def add(self, decoded: Any, label: Any) -> None:
        """Count one sample. Each metric has its own types for both."""

    def values(self) -> dict[str, float]: ...

    def change_from(self, baseline: Self, seed: int) -> Change: ...

    def no_change(self) -> Change:
        """What an engine with the very same answers would show on these samples."""

    def guessing(self) -> str:
        """The score in words if it shows no skill, and else nothing."""


@dataclass(frozen=True)
class Meaning:
    """What the outputs are taken for. Without a task they are only numbers."""

    task: Task | None = None
    given: tuple[str, ...] = ()
    """The outputs that the task's decoder gets."""
    classes: int = 0
    """For a classifier, how many it has."""
    new_metric: Callable[[], Metric] | None = None
    read: tuple[str, ...] = ()
    """The outputs that the metric depends on."""

    def decode(self, outputs: Feed, one: Batch) -> Decoded:
        assert self.task
        return self.task.decode({name: outputs[name] for name in self.given if name in outputs}, one)[0]

    def with_threshold(self, probes: Iterable[Probe]) -> "Meaning":
        """For the engine that gave `probes`. Of two classes, one may give a logit and another a probability."""
        if not (self.task and self.new_metric and self.classes == 2):
            return self
        raw = replace(self, task=replace(self.task, threshold=None))
        scores = [np.asarray(raw.decode(outputs, one)) for one, outputs in islice(probes, _PROBED_SCORES)]
        if not scores:
            return self
        return replace(self, task=replace(self.task, threshold=_binary_threshold(scores)))


def interpret(largest: Probe, probes: Callable[[], Iterator[Probe]], dataset: Dataset, task: Task | None) -> Meaning:
    """From the baseline's outputs: for a large sample, and as far as needed for others, which come in random order."""
    (one, outputs), task = largest, task or PLAIN_IMAGES
    label = one.samples[0].label
    has_class = isinstance(label, int | np.integer)
    if task.picks_outputs:
        meaning = Meaning(task, tuple(outputs))
        decoded = meaning.decode(outputs, one)
    elif rows := _rows_of_scores(outputs):
        name = _scored_output(rows, probes(), dataset.classes) if has_class else next(iter(rows))
        meaning, decoded = Meaning(task, (name,)), outputs[name].reshape(-1)
    else:
        meaning, decoded = Meaning(), None
    if isinstance(label, Annotations):
        if not isinstance(decoded, Detections):
            raise UsageError("The labels are COCO boxes. Decode them with --task yolox, detr, dino or FILE.py:NAME.")
        return replace(meaning, new_metric=Detection, read=_outputs_read(meaning, largest))
    if not isinstance(decoded, np.ndarray) or (decoded.size == 1 and not (has_class and _is_binary(dataset))):
        return Meaning()
    meaning = replace(meaning, classes=max(decoded.size, 2))
    if not has_class:
        return meaning
    meaning = replace(meaning, new_metric=lambda: Classification(dataset.classes), read=_outputs_read(meaning, largest))
    return meaning.with_threshold(probes())


def _is_binary(dataset: Dataset) -> bool:
    """Other whole numbers beside one score are the targets of a regression."""
    spread_out = dataset.indices[:: -(-len(dataset) // _PROBED_SCORES)]
    return {dataset.read(index).label for index in spread_out} <= {0, 1}


def _outputs_read(meaning: Meaning, probe: Probe) -> tuple[str, ...]:
    """A decoder is anyone's code, so it is tried with each output filled with zeros and with ones."""
    one, outputs = probe
    if len(meaning.given) == 1:
        return meaning.given

    def answer(changes: Feed) -> bytes | None:
        with suppress(DataError), np.errstate(all="ignore"):
            decoded = meaning.decode({**outputs, **changes}, one)
            parts = vars(decoded).values() if isinstance(decoded, Detections) else [decoded]
            return b"".join(part.tobytes() for part in parts)
        return None

    def filled(level: int, names: Iterable[str]) -> Feed:
        return {name: np.full_like(outputs[name], level) for name in names}

    # A sample without detections reads no boxes, so the same is tried where every score is 1.
    starts = [(start, answer(start)) for start in ({}, filled(1, meaning.given))]
    return tuple(
        name
        for name in meaning.given
        if any(answer({**start, **filled(level, [name])}) != usual for start, usual in starts for level in (0, 1))
    )


def _rows_of_scores(outputs: Feed) -> dict[str, int]:
    """The float outputs that are one row of numbers, with their lengths. The likeliest to be scores comes first."""
    rows = {name: value for name, value in outputs.items() if is_float(value.dtype) and value.squeeze().ndim <= 1}

    def unlikeliness(name: str) -> tuple[bool, ...]:
        is_one_token = rows[name].ndim > 2
        return rows[name].size == 1, is_one_token, not _USUAL_NAMES.search(name)

    return {name: rows[name].size for name in sorted(rows, key=unlikeliness) if rows[name].size}


def _binary_threshold(scores: Sequence[np.ndarray]) -> float | None:
    """A half for probabilities and zero for logits. None if a sample has several scores."""
    if any(each.size != 1 for each in scores):
        return None
    values = np.concatenate([each.reshape(-1) for each in scores]).astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = values.min(initial=0), values.max(initial=0)
    return 0.5 if low >= -_OVERSHOOT * high and high <= 1 + _OVERSHOOT else 0.0


def _scored_output(rows: Mapping[str, int], probes: Iterable[Probe], class_names: Sequence[str] | None) -> str:
    """The row that the labels bear out. If none does, the likeliest, whose score will then show that."""
    if len(rows) == 1:
        return next(iter(rows))
    labels: list[int] = []
    answers: dict[str, list[float]] = {name: [] for name in rows}
    probes, fitting, best = islice(probes, _MOST_PROBED), list(rows), list[str]()
    while len(best) != 1:
        count = len(labels)
        for one, outputs in islice(probes, max(count, _PROBED_SCORES)):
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
    return np.where(np.isnan(values), NO_CLASS, values > _binary_threshold(list(values)))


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
