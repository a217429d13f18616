"""One engine's decoded answers while it is scored: its metric, and how far they keep to the baseline's."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from halfstep.data.dataset import Batch
from halfstep.errors import DataError
from halfstep.findings import Finding
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.metrics import Meaning
from halfstep.measure.accuracy.scored_output import Probe
from halfstep.measure.statistics import Change
from halfstep.tasks.classification import NO_CLASS
from halfstep.tasks.detection import NOTHING_FOUND, Detector
from halfstep.tasks.task import Scored


class Answers:
    def __init__(self, meaning: Meaning, outputs: Iterable[str], is_narrowed: bool) -> None:
        """A narrowed engine whose outputs cannot be decoded or scored fails alone, and the others are still judged."""
        self._meaning, self._is_narrowed = meaning, is_narrowed
        self.metric = meaning.new_metric() if meaning.new_metric else None
        self.classifies = meaning.classes is not None and set(meaning.given) <= set(outputs)
        self.prediction = NO_CLASS
        """The class of the latest sample."""
        self.unclassified = 0
        self._failure = ""
        self._latest: Any = None
        self._label: Any = None
        self._samples = self._agreed = 0
        self._agreement = meaning.task.new_agreement() if isinstance(meaning.task, Scored) else None
        self._distance: np.ndarray | None = np.zeros(2)

    @property
    def has_failed(self) -> bool:
        return bool(self._failure)

    def find_threshold(self, probes: Iterable[Probe]) -> None:
        self._meaning = self._meaning.with_threshold(probes)

    def add(self, one: Batch, outputs: Feed, baseline: "Answers", is_finite: bool) -> None:
        """Count a batch of one sample, which the baseline has already counted."""
        self._samples += 1
        if not self.metric:
            self.classifies = self.classifies and baseline.classifies and self._has_scores(outputs)
        if self._failure or not (self.metric or self.classifies):
            return
        with self._failing_alone(baseline, is_finite):
            self._count(one, self._decode(outputs, one), baseline)

    def finish(self, baseline: "Answers", is_finite: bool) -> None:
        """Counts that are all finite may still have no total, as a precision has none where nothing was found."""
        with self._failing_alone(baseline, is_finite):
            self.values()

    def values(self) -> dict[str, float]:
        if not self.metric:
            return {}
        return {self.metric.name: math.nan} if self._failure else self.metric.values()

    def change_from(self, baseline: "Answers", seed: int) -> Change | None:
        """None without a metric."""
        if not (self.metric and baseline.metric):
            return None
        if self._failure:
            return Change(-math.inf, 0.0, self._samples, lambda _: (-math.inf, -math.inf))
        return self.metric.change_from(baseline.metric, seed)

    @property
    def agreement(self) -> float | None:
        if self.classifies:
            return 100 * self._agreed / self._samples
        return self._agreement.per_cent if self._agreement and not self._failure else None

    @property
    def error(self) -> float | None:
        """The mean distance from the baseline's answers, in per cent."""
        if self._failure or (self._distance is not None and np.isnan(self._distance).any()):
            return math.inf
        if self._distance is None or not self._distance[1]:
            return None
        return 100 * float(self._distance[0] / self._distance[1])

    def findings(self, name: str) -> Iterator[Finding]:
        if self._failure:
            message = f"{name} gives outputs that cannot be scored, so it fails. {self._failure}"
            yield Finding("unscorable", message, "`halfstep diff` names the layers that change them most.")

    @contextmanager
    def _failing_alone(self, baseline: "Answers", is_finite: bool) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if self is baseline or (is_finite and not self._is_narrowed) or not isinstance(self._meaning.task, Scored):
                raise
            self._failure = str(error)

    def _count(self, one: Batch, answer: Any, baseline: "Answers") -> None:
        meaning, sample, self._latest = self._meaning, one.samples[0], answer
        if self is baseline:
            self._label = meaning.stand_in(answer) if meaning.stand_in else sample.label
        try:
            if self.metric:
                self.metric.add(answer, baseline._label)
        except DataError as error:
            raise DataError(f"Cannot score sample {sample.name}. {error}") from error
        if not self.metric and np.size(answer) != (meaning.classes or 1):  # A user's answers that vary in length.
            self.classifies, self._distance = False, None
            return
        if self.classifies:
            self.prediction = meaning.names.class_of(answer)
            self._agreed += self.prediction == baseline.prediction
            self.unclassified += self.prediction == NO_CLASS
        if self is not baseline and meaning.task:
            if self._agreement:
                self._agreement.add(baseline._latest, answer)
            share = meaning.task.distance(baseline._latest, answer)
            self._distance = None if share is None or self._distance is None else self._distance + share

    def _decode(self, outputs: Feed, one: Batch) -> Any:
        """Ruined scores can look like another kind of detector's. A narrowed engine has then found nothing."""
        try:
            return self._meaning.decode(outputs, one)
        except DataError:
            if isinstance(self._meaning.task, Detector) and self._is_narrowed:
                return NOTHING_FOUND
            raise

    def _has_scores(self, outputs: Feed) -> bool:
        """Without labels, one sample that is no such row shows that the model is no classifier."""
        task, given = self._meaning.task, self._meaning.given
        if task and task.picks_outputs:
            return True
        return outputs[given[0]].size == self._meaning.classes and outputs[given[0]].squeeze().ndim == 1
