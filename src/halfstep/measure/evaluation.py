"""Scores engines on the same samples, in one streaming pass."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Batch, Dataset
from halfstep.data.outputs import real_rows
from halfstep.data.tasks import Task
from halfstep.findings import Finding
from halfstep.measure.classification import NO_CLASS, predicted_class
from halfstep.measure.divergence import Divergence
from halfstep.measure.entrants import Entrant, input_names, output_names
from halfstep.measure.figures import AccuracyComparison, EngineAccuracy
from halfstep.measure.metrics import Meaning, interpret
from halfstep.measure.verdicts import ACCURACY_MARGIN, count_to_settle, judge, judge_budget
from halfstep.model.graph import Feed

_LABELS_UNUSED = Finding(
    "labels-unused",
    "The labels were not used: only class indices for a row of scores, or COCO boxes for a detector, can be scored.",
    "Decode the outputs with --task FILE.py:NAME to score them.",
)


@dataclass(frozen=True)
class Scoring:
    task: Task | None = None
    batch: int | None = None
    margin: float = ACCURACY_MARGIN
    max_drop: float | None = None
    seed: int = 0
    decode: bool = True
    """False leaves labels and classes alone, and measures only divergence."""


@dataclass(frozen=True)
class Evaluation:
    samples: int
    duplicates: int
    skipped: int
    engines: tuple[EngineAccuracy, ...]
    comparisons: tuple[AccuracyComparison, ...]
    findings: tuple[Finding, ...]


def evaluate(
    entrants: Sequence[Entrant],
    dataset: Dataset,
    scoring: Scoring,
    *,
    skip: Collection[bytes] = (),
    deadline: float = math.inf,
) -> Evaluation:
    """Passes over samples whose digests are in `skip`. Stops early once `time.monotonic()` is past `deadline`."""
    meaning = _meaning(entrants[0], dataset, scoring.task) if scoring.decode else Meaning()
    baseline, *rivals = tallies = [_Tally(entrant, entrants[0], meaning) for entrant in entrants]
    seen: set[bytes] = set()
    visited = skipped = 0
    description = "Scoring" if scoring.decode else "Comparing outputs"
    for batch in progress.track(dataset.batches(scoring.batch), description, len(dataset), lambda each: each.count):
        visited += batch.count
        skipped += sum(digest in skip for digest in batch.digests)
        fresh = {
            digest: batch.digests.index(digest) for digest in batch.digests if not (digest in seen or digest in skip)
        }
        seen.update(fresh)
        outputs = [tally.run(batch) for tally in tallies if fresh]
        for index in fresh.values():
            rows = [_row(each, batch, index) for each in outputs]
            for tally, row in zip(tallies, rows, strict=True):
                tally.add(_alone(batch, index), row, baseline, rows[0])
        if seen and time.monotonic() > deadline:
            break
    findings = [finding for tally in tallies for finding in tally.findings(len(seen))]
    if scoring.decode and dataset.labelled and not meaning.new_metric:
        findings.append(_LABELS_UNUSED)
    engines = tuple(tally.figures() for tally in tallies)
    comparisons = tuple(rival.against(baseline, scoring) for rival in rivals)
    return Evaluation(len(seen), visited - skipped - len(seen), skipped, engines, comparisons, tuple(findings))


def has_metric(entrant: Entrant, dataset: Dataset, task: Task | None) -> bool:
    """Whether the labels can score the outputs. It runs one sample, and so fails early on a task that does not fit."""
    new_metric = _meaning(entrant, dataset, task).new_metric
    return new_metric is not None and new_metric() is not None


class _Tally:
    """All that is kept of one engine's outputs."""

    def __init__(self, entrant: Entrant, baseline: Entrant, meaning: Meaning) -> None:
        self._entrant, self._meaning = entrant, meaning
        self._metric = meaning.new_metric() if meaning.new_metric else None
        self._inputs, self._outputs = input_names(entrant, baseline), output_names(entrant, baseline)
        self._divergence = Divergence([spec for spec in baseline.engine.outputs if spec.name in self._outputs])
        self._prediction = NO_CLASS
        self._agreed = self._unclassified = 0

    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        outputs = self._entrant.engine.run({ours: batch.feed[theirs] for theirs, ours in self._inputs.items()})
        return real_rows({theirs: outputs[ours] for theirs, ours in self._outputs.items()}, batch)

    def add(self, one: Batch, outputs: Feed, baseline: "_Tally", baseline_outputs: Feed) -> None:
        """Count a batch of one sample, which the baseline has already counted."""
        if self is not baseline:
            self._divergence.add(baseline_outputs, outputs)
        if not self._meaning.task:
            return
        (decoded,) = self._meaning.task.decode(outputs, one)
        if self._metric:
            self._metric.add(decoded, one.samples[0].label)
        if isinstance(decoded, np.ndarray):
            self._prediction = predicted_class(decoded)
            self._agreed += self._prediction == baseline._prediction
            self._unclassified += self._prediction == NO_CLASS

    def figures(self) -> EngineAccuracy:
        metrics = self._metric.values() if self._metric else {}
        return EngineAccuracy(self._entrant.name, self._entrant.engine.precision, metrics)

    def against(self, baseline: "_Tally", scoring: Scoring) -> AccuracyComparison:
        if self._metric and baseline._metric:
            change = self._metric.change_from(baseline._metric, scoring.seed)
        else:
            change = self._divergence.as_change(scoring.seed)
        interval = change.interval
        return AccuracyComparison(
            name=self._entrant.name,
            baseline=baseline._entrant.name,
            metric=self._metric.name if self._metric else "divergence",
            difference=change.estimate,
            interval=interval,
            p_value=change.p_value,
            verdict=judge(interval, scoring.margin),
            samples_to_settle=count_to_settle(change.interval_at, change.samples, scoring.margin),
            budget=None if scoring.max_drop is None else judge_budget(change.estimate, interval, -scoring.max_drop),
            agreement=100 * self._agreed / change.samples if self._meaning.classifies else None,
            non_finite=max(self._divergence.non_finite.values(), default=0),
            divergence=self._divergence.worst,
            mean_divergence=self._divergence.mean,
        )

    def findings(self, samples: int) -> list[Finding]:
        name, findings = self._entrant.name, []
        if count := max([self._unclassified, *self._divergence.non_finite.values()]):
            message = f"{name} gives NaN or infinity on {count:,} of {samples:,} samples. They count as wrong."
            advice = "Check the data for NaN, and keep layers that overflow wide with --layer-precision 'PATTERN=fp32'."
            findings.append(Finding("non-finite", message, advice))
        for output, count in self._divergence.misshapen.items():
            message = f"{name}'s output '{output}' has another shape on {count:,} of {samples:,} samples."
            findings.append(Finding("shape-mismatch", message, "Give labels and a --task, so that both can be scored."))
        return findings


def _meaning(entrant: Entrant, dataset: Dataset, task: Task | None) -> Meaning:
    batch = next(dataset.batches())
    outputs = real_rows(entrant.engine.run(batch.feed), batch)
    return interpret(_row(outputs, batch, 0), _alone(batch, 0), dataset, task)


def _alone(batch: Batch, index: int) -> Batch:
    return Batch([batch.samples[index]], batch.batching, 1)


def _row(outputs: Feed, batch: Batch, index: int) -> Feed:
    """One sample's outputs, as a batch of one. An output without a row for each sample is shared by all."""
    tensors = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}
    return {
        name: value[index : index + 1] if value.shape[:1] == (batch.count,) else value
        for name, value in tensors.items()
    }
