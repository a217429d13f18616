"""What is kept of an engine's outputs while it is scored: its metric, its divergence and what changed most."""

from typing import NamedTuple

import numpy as np

from halfstep.data.dataset import Batch, Sample
from halfstep.engine.engine import Engine
from halfstep.findings import Finding
from halfstep.measure.classification import NO_CLASS, predicted_class
from halfstep.measure.divergence import Divergence, sample_divergence
from halfstep.measure.entrants import Entrant, input_names, output_names
from halfstep.measure.figures import AccuracyComparison, ChangedSample, EngineAccuracy
from halfstep.measure.metrics import Meaning
from halfstep.measure.unrelated import RowChecker
from halfstep.measure.verdicts import count_to_settle, judge, judge_budget
from halfstep.model.graph import Feed

_CHANGED_KEPT = 20


class Runner(NamedTuple):
    """An engine under the baseline's names."""

    engine: Engine
    inputs: dict[str, str]
    outputs: dict[str, str]

    def run(self, feed: Feed) -> Feed:
        results = self.engine.run({ours: feed[theirs] for theirs, ours in self.inputs.items()})
        return {theirs: results[ours] for theirs, ours in self.outputs.items()}


class Tally:
    """All that is kept of one engine's outputs."""

    def __init__(self, entrant: Entrant, baseline: Entrant, meaning: Meaning) -> None:
        self._entrant, self._meaning, self.name = entrant, meaning, entrant.name
        self._metric = meaning.new_metric() if meaning.new_metric else None
        self.runner = Runner(entrant.engine, input_names(entrant, baseline), output_names(entrant, baseline))
        self._outputs = self.runner.outputs
        self._divergence = Divergence([spec for spec in baseline.engine.outputs if spec.name in self._outputs])
        self._prediction = NO_CLASS
        self._agreed = self._unclassified = 0
        self._changed: list[ChangedSample] = []
        self.checker = entrant.saved and RowChecker(entrant.name, entrant.saved.rows, entrant.saved.batch)

    def replay(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Empty unless the outputs were saved."""
        saved = self._entrant.saved
        return {theirs: saved.rows[ours][start:stop] for theirs, ours in self._outputs.items()} if saved else {}

    def check_row(self, position: int, outputs: Feed, live: "Tally", expected: Feed) -> None:
        """Hold the saved row that was just counted against a running engine's."""
        if self.checker:
            self.checker.add(position, expected, outputs, self._prediction != live._prediction)

    def add(self, one: Batch, outputs: Feed, baseline: "Tally", baseline_outputs: Feed) -> None:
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

    def note_change(self, sample: Sample, position: int, outputs: Feed, baseline: "Tally", expected: Feed) -> None:
        """Keep the sample that was just counted, if it is among those that changed most."""
        if not (divergence := sample_divergence(expected, outputs)):
            return
        before, after = (baseline._prediction, self._prediction) if self._meaning.classifies else (None, None)
        label = int(sample.label) if isinstance(sample.label, int | np.integer) else None
        self._changed.append(ChangedSample(sample.name, position, divergence, before, after, label))
        self._changed.sort(key=lambda each: (each.before == each.after, -each.divergence))
        del self._changed[_CHANGED_KEPT:]

    def figures(self) -> EngineAccuracy:
        metrics = self._metric.values() if self._metric else {}
        return EngineAccuracy(self._entrant.name, "saved" if self.checker else self._entrant.engine.precision, metrics)

    def against(self, baseline: "Tally", margin: float, max_drop: float | None, seed: int) -> AccuracyComparison:
        if self._metric and baseline._metric:
            change = self._metric.change_from(baseline._metric, seed)
        else:
            change = self._divergence.as_change(seed)
        interval = change.interval
        return AccuracyComparison(
            name=self._entrant.name,
            baseline=baseline._entrant.name,
            metric=self._metric.name if self._metric else "divergence",
            difference=change.estimate,
            interval=interval,
            p_value=change.p_value,
            verdict=judge(interval, margin),
            samples_to_settle=count_to_settle(change.interval_at, change.samples, margin),
            budget=None if max_drop is None else judge_budget(change.estimate, interval, -max_drop),
            agreement=100 * self._agreed / change.samples if self._meaning.classifies else None,
            non_finite=max(self._divergence.non_finite.values(), default=0),
            divergence=self._divergence.worst,
            mean_divergence=self._divergence.mean,
            changed=tuple(self._changed),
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
