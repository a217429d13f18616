"""Which metric a model's outputs and labels call for, and which outputs it reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol, Self

import numpy as np

from halfstep.data.coco import Annotations
from halfstep.data.dataset import Batch, Dataset
from halfstep.errors import DataError, UsageError
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.classification import Classification
from halfstep.measure.accuracy.detection import Detection
from halfstep.measure.accuracy.scores import PROBED_SCORES, Probe, binary_threshold, rows_of_scores, scored_output
from halfstep.measure.statistics import Change
from halfstep.tasks.classification import PLAIN_IMAGES
from halfstep.tasks.task import Decoded, Detections, Task


class Metric(Protocol):
    """One engine's score against labels. To add a kind, implement this and name it in `interpret`."""

    name: str
    """The key of `values` that verdicts and budgets go by."""

    def add(self, decoded: Any, label: Any) -> None: ...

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
        scores = [np.asarray(raw.decode(outputs, one)) for one, outputs in islice(probes, PROBED_SCORES)]
        if not scores:
            return self
        return replace(self, task=replace(self.task, threshold=binary_threshold(scores)))


def interpret(largest: Probe, probes: Callable[[], Iterator[Probe]], dataset: Dataset, task: Task | None) -> Meaning:
    """From the baseline's outputs: for a large sample, and as far as needed for others, which come in random order."""
    (one, outputs), task = largest, task or PLAIN_IMAGES
    label = one.samples[0].label
    has_class = isinstance(label, int | np.integer)
    if task.picks_outputs:
        meaning = Meaning(task, tuple(outputs))
        decoded = meaning.decode(outputs, one)
    elif rows := rows_of_scores(outputs):
        name = scored_output(rows, probes(), dataset.classes) if has_class else next(iter(rows))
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
    spread_out = dataset.indices[:: -(-len(dataset) // PROBED_SCORES)]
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
