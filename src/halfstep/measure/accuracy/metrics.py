"""Which metric a model's outputs, task and labels call for, and which outputs it reads."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Protocol, Self

import numpy as np

from halfstep.data.coco import Annotations
from halfstep.data.dataset import Batch, Dataset
from halfstep.errors import DataError, UsageError
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.classification import Classification, ClassNames
from halfstep.measure.accuracy.detection import Detection, can_score_boxes
from halfstep.measure.accuracy.scored_output import PROBED_SCORES, Probe, binary_threshold, scored_output
from halfstep.measure.accuracy.scores import Scores
from halfstep.measure.statistics import Change
from halfstep.tasks.classification import PLAIN_IMAGES, class_answer, class_outputs, names_a_class
from halfstep.tasks.detection import Detections
from halfstep.tasks.resemblance import LOOKS, likely_task
from halfstep.tasks.task import Scored, Task, row_of

_PROBED_FOR_READS = 4
_NAMES_OF_SCORES = re.compile("logit|prob|score|class|softmax", re.IGNORECASE)

Probes = Callable[[], Iterator[Probe]]
"""The baseline's outputs for one sample after another, in random order."""


class Metric(Protocol):
    """One engine's score against labels."""

    name: str
    """The key of `values` that verdicts and budgets go by."""
    lower_is_better: bool

    def add(self, answer: Any, label: Any) -> None:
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
    classes: int | None = None
    """For a classifier, how many it has, or 0 if it names its class and so does not tell."""
    new_metric: Callable[[], Metric] | None = None
    read: tuple[str, ...] = ()
    """The outputs that the metric depends on."""
    stand_in: Callable[[Any], Any] | None = None
    """Makes a label of the baseline's answer, where the data has none for the metric."""
    uses_labels: bool = False
    names: ClassNames = field(default_factory=ClassNames)
    likely_task: str | None = None
    """What the outputs look like, if nothing scores them."""

    def decode(self, outputs: Feed, one: Batch) -> Any:
        assert self.task
        return self.task.decode({name: outputs[name] for name in self.given if name in outputs}, one)[0]

    def with_threshold(self, probes: Iterable[Probe]) -> "Meaning":
        """For the engine that gave `probes`. Of two classes, one may give a logit and another a probability."""
        if not (self.task and self.new_metric and self.classes == 2):
            return self
        raw = replace(self, task=replace(self.task, threshold=None))
        scores = [np.asarray(raw.decode(outputs, one)) for one, outputs in islice(probes, PROBED_SCORES)]
        if not scores:
            return self
        return replace(self, task=replace(self.task, threshold=binary_threshold(scores)))

    @property
    def scores_alone(self) -> bool:
        """Whether one engine has a score, with no other to be held against."""
        return bool(self.new_metric) and not self.stand_in

    @property
    def has_answers(self) -> bool:
        """Whether labels, a task or an output's name show that the outputs are more than a row of features."""
        is_named = self.task is not None and self.task.name != PLAIN_IMAGES.name
        return bool(self.new_metric) or is_named or any(map(_NAMES_OF_SCORES.search, self.given))

    @property
    def suggestion(self) -> str:
        """A sentence, with a space before it, or nothing."""
        task = self.likely_task
        return f" The outputs look like {LOOKS[task]}, which --task {task} scores." if task else ""


def interpret(largest: Probe, probes: Probes, dataset: Dataset, task: Task | None) -> Meaning:
    """From the baseline's outputs: for a large sample, and as far as needed for others."""
    (one, outputs), task = largest, task or PLAIN_IMAGES
    sample, row = one.samples[0], row_of(outputs, 0)
    has_class = isinstance(sample.label, int | np.integer)
    meaning, answer = Meaning(names=ClassNames(dataset.classes)), None
    if dataset.labelled or task.picks_outputs:
        dataset.batching.check_separable()
    if task.picks_outputs:
        meaning = replace(meaning, task=task, given=task.needed_outputs(row, sample))
        answer = meaning.decode(outputs, one)
    elif has_class and class_outputs(row):
        name = scored_output(row, probes(), meaning.names)
        meaning, answer = replace(meaning, task=task, given=(name,)), class_answer(row[name])
    elif likely := likely_task(row, sample):
        meaning = Meaning(likely_task=likely)
    elif rows := [name for name in class_outputs(row) if not names_a_class(row[name])]:
        meaning, answer = replace(meaning, task=task, given=(rows[0],)), class_answer(row[rows[0]])
    if isinstance(task, Scored):
        return _with_scores(meaning, task, answer, largest, probes)
    if isinstance(answer, Detections):
        return _with_boxes(meaning, largest, probes)
    if isinstance(sample.label, Annotations):
        tasks = "yolo, yolox, detr, dino or FILE.py:NAME"
        raise UsageError(f"The labels are boxes. Decode the outputs with --task {tasks}.{meaning.suggestion}")
    if isinstance(answer, int | str):
        meaning = replace(meaning, classes=0)
    elif isinstance(answer, np.ndarray) and (answer.size > 1 or (answer.size and has_class and _is_binary(dataset))):
        meaning = replace(meaning, classes=max(answer.size, 2))
    else:
        return Meaning(likely_task=meaning.likely_task)
    if not has_class:
        return meaning
    names, read = meaning.names, _outputs_read(meaning, [largest])
    return replace(meaning, new_metric=lambda: Classification(names), read=read, uses_labels=True).with_threshold(
        probes()
    )


def _with_scores(meaning: Meaning, task: Scored, answer: Any, largest: Probe, probes: Probes) -> Meaning:
    uses_labels = task.takes(largest.one.samples[0].label, answer)
    has_truth = uses_labels or task.is_own_label
    if not has_truth and all(map(task.is_trivial, _answers(meaning, largest, probes))):
        return Meaning()
    meaning = replace(meaning, stand_in=None if has_truth else task.as_label, uses_labels=uses_labels)
    read = _outputs_read(meaning, chain([largest], islice(probes(), _PROBED_FOR_READS)))
    return replace(meaning, new_metric=lambda: Scores(task, stand_in_labels=not has_truth), read=read)


def _with_boxes(meaning: Meaning, largest: Probe, probes: Probes) -> Meaning:
    if isinstance(largest.one.samples[0].label, Annotations):
        return replace(meaning, new_metric=Detection, read=_outputs_read(meaning, [largest]), uses_labels=True)
    if not can_score_boxes() or not any(found.confident().scores.size for found in _answers(meaning, largest, probes)):
        return Meaning()
    return replace(meaning, new_metric=Detection, read=_outputs_read(meaning, [largest]), stand_in=Detections.as_label)


def _answers(meaning: Meaning, largest: Probe, probes: Probes) -> Iterator[Any]:
    return (meaning.decode(outputs, one) for one, outputs in chain([largest], islice(probes(), PROBED_SCORES)))


def _is_binary(dataset: Dataset) -> bool:
    """Other whole numbers beside one score are the targets of a regression."""
    spread_out = dataset.indices[:: -(-len(dataset) // PROBED_SCORES)]
    return {dataset.read(index).label for index in spread_out} <= {0, 1}


def _outputs_read(meaning: Meaning, probes: Iterable[Probe]) -> tuple[str, ...]:
    """A decoder is anyone's code, so it is tried with each output filled with zeros and with ones."""
    if len(meaning.given) == 1:
        return meaning.given
    read = {name for probe in probes for name in _outputs_read_in(meaning, probe)}
    return tuple(name for name in meaning.given if name in read)


def _outputs_read_in(meaning: Meaning, probe: Probe) -> list[str]:
    (one, outputs), task = probe, meaning.task
    label = meaning.stand_in(meaning.decode(outputs, one)) if meaning.stand_in else one.samples[0].label

    def result(changes: Feed) -> bytes | None:
        """With a score, what counts is whether that moves, as an answer may hold more than it reads."""
        with suppress(DataError), np.errstate(all="ignore"):
            answer = meaning.decode({**outputs, **changes}, one)
            if isinstance(task, Scored):
                answer = task.score(answer, label)
                answer = list(answer.values()) if isinstance(answer, Mapping) else answer
            parts = [answer.boxes, answer.scores, answer.categories] if isinstance(answer, Detections) else [answer]
            return b"".join(np.asarray(part).tobytes() for part in parts)
        return None

    def filled(level: int, names: Iterable[str]) -> Feed:
        return {name: np.full_like(outputs[name], level) for name in names}

    # A sample without detections reads no boxes, so the same is tried where every score is 1.
    starts = [(start, result(start)) for start in ({}, filled(1, meaning.given))]
    return [
        name
        for name in meaning.given
        if any(result({**start, **filled(level, [name])}) != usual for start, usual in starts for level in (0, 1))
    ]
