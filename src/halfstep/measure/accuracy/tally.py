"""What is kept of an engine's outputs while it is scored: its metric, its divergence and what changed most."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.data.dataset import Batch, Sample
from halfstep.errors import UsageError
from halfstep.findings import Finding, listed
from halfstep.ir.feeds import shapes_of
from halfstep.ir.graph import Feed, Graph, Shape, TensorSpec
from halfstep.measure.accuracy.answers import Answers
from halfstep.measure.accuracy.divergence import RMS_FLOOR, Divergence, is_text, sample_divergence
from halfstep.measure.accuracy.metrics import Meaning
from halfstep.measure.accuracy.ruin import Ruin
from halfstep.measure.accuracy.unrelated_outputs import RowChecker
from halfstep.measure.figures import AccuracyComparison, ChangedSample, EngineAccuracy, outputs_text
from halfstep.measure.named_engines import NamedEngine, Runner
from halfstep.measure.statistics import count_to_prove, count_to_settle, judge, judge_budget
from halfstep.ops.evaluate import draws_noise, inner_random_nodes
from halfstep.ops.shapes import infer
from halfstep.runtime.introspect import file_of

_CHANGED_KEPT = 20
_NEGLIGIBLE_NOISE = 0.1
"""Noise under this share of an output's divergence leaves it comparable."""
_TELLING_NOISE = 1 / 3
"""Noise of this share of an output's error could be what ruins it."""
_NODES_SHOWN = 3


class Row(NamedTuple):
    """One sample's outputs, as a batch of one."""

    whole: Feed
    unpadded: Feed
    """Without the positions that an attention mask hides."""


class Tally:
    def __init__(self, named: NamedEngine, baseline: NamedEngine, meaning: Meaning) -> None:
        self.name, self._saved, self._meaning = named.name, named.saved, meaning
        self.runner = Runner.of(named, baseline)
        self._outputs = self.runner.outputs
        self._missing = [spec.name for spec in baseline.engine.outputs if spec.name not in self._outputs]
        if lacked := [name for name in meaning.read if name in self._missing]:
            raise UsageError(
                f"{self.name} lacks {outputs_text(lacked)}, which is scored. Compare engines of one model."
            )
        specs = [spec for spec in baseline.engine.outputs if spec.name in self._outputs]
        self._divergence, self._noise = Divergence(specs), Divergence(specs)
        self._unread = _UnreadOutputs(baseline, named, specs, meaning)
        self.random_nodes = () if named.saved else random_nodes(file_of(named.engine).graph)
        is_narrowed = named.engine.precision not in ("fp32", baseline.engine.precision)
        self.answers = Answers(meaning, self._outputs, is_narrowed)
        self._metric = self.answers.metric
        self._has_values = False
        self._overflow: Finding | None = None
        self._changed: list[ChangedSample] = []
        self.checker = named.saved and RowChecker(named.name, named.saved.rows, named.saved.batch)

    def replay(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Empty unless the outputs were saved."""
        saved = self._saved
        return {theirs: saved.rows[ours][start:stop] for theirs, ours in self._outputs.items()} if saved else {}

    def check_row(self, position: int, outputs: Feed, live: "Tally", expected: Feed) -> None:
        """Hold the saved row that was just counted against a running engine's."""
        if self.checker:
            self.checker.add(position, expected, outputs, self.answers.prediction != live.answers.prediction)

    def add(self, one: Batch, row: Row, baseline: "Tally", expected: Row) -> None:
        """Count a batch of one sample, which the baseline has already counted."""
        if self is baseline:
            self._has_values = self._has_values or any(map(_has_values, row.unpadded.values()))
        else:
            self._divergence.add(expected.unpadded, row.unpadded)
            self._unread.add(one, expected.unpadded, row.unpadded)
        self.answers.add(one, row.whole, baseline.answers, is_finite=not self._divergence.non_finite)

    def finish(self, baseline: "Tally") -> None:
        self.answers.finish(baseline.answers, is_finite=not self._divergence.non_finite)

    def add_second_run(self, outputs: Feed, again: Feed) -> None:
        self._noise.add(outputs, again)

    def note_overflow(self, finding: Finding) -> None:
        """The engine refused a call, so it fails whatever its outputs would have been."""
        self._overflow = self._overflow or replace(finding, message=f"{self.name}: {finding.message}")
        self._divergence.has_failed = True

    def note_change(self, sample: Sample, position: int, outputs: Feed, baseline: "Tally", expected: Feed) -> None:
        """Keep the sample that was just counted, if it is among those that changed most."""
        if not (divergence := sample_divergence(expected, outputs)):
            return
        answers = self.answers
        before, after = (baseline.answers.prediction, answers.prediction) if answers.classifies else (None, None)
        label = int(sample.label) if isinstance(sample.label, int | np.integer) else None
        self._changed.append(ChangedSample(sample.name, position, divergence, before, after, label))
        self._changed.sort(key=lambda each: (each.before == each.after, -each.divergence))
        del self._changed[_CHANGED_KEPT:]

    def figures(self) -> EngineAccuracy:
        metrics = self.answers.values()
        return EngineAccuracy(self.name, "saved" if self.checker else self.runner.engine.precision, metrics)

    def fault_as_baseline(self) -> str:
        if self._metric:
            return self._metric.guessing()
        return "" if self._has_values else "gives outputs that are empty or not finite on every sample"

    def can_prove(self, max_drop: float | None) -> bool:
        """Whether an engine with the very same answers would meet the budget on these samples."""
        if max_drop is None or not self._metric:
            return True
        return judge_budget(0, self._metric.no_change().interval, -max_drop) == "met"

    def doubt_budget(self, max_drop: float | None) -> Iterator[Finding]:
        """Budgets are usually given for per cent, and a user's score may run from 0 to 1.

        A budget of 1 is `optimize`'s default, so nobody may have meant it.
        """
        task, metric = self._meaning.task, self._metric
        if not (max_drop and task and task.takes_labels_as_written and metric) or metric.lower_is_better:
            return
        if 0 < (score := metric.values()[metric.name]) <= max_drop:
            message = f"{self.name} scores {score:.3g} in {metric.name}, so even 0 is within a budget of {max_drop:g}."
            advice = "--max-drop is in the score's own units. Give a smaller one, or score in per cent."
            if max_drop == 1:
                raise UsageError(f"{message} {advice}")
            yield Finding("loose-budget", message, advice)

    def against(self, baseline: "Tally", margin: float, max_drop: float | None, seed: int) -> AccuracyComparison:
        answers = self.answers
        change = answers.change_from(baseline.answers, seed) or self._divergence.as_change(seed)
        interval = change.interval
        budget = None if max_drop is None else judge_budget(change.estimate, interval, -max_drop)
        harms, unchecked = self._unread.judge(self._divergence, baseline._noise)
        ruined = (*self._divergence.non_finite, *harms)
        obstacles = self._obstacles(baseline, change.samples) if self._metric or unchecked or budget != "met" else {}
        is_broken = bool(ruined or self._overflow or answers.has_failed)
        is_blind = bool(obstacles) and not self._metric and not is_broken
        if is_blind:
            unchecked = tuple(obstacles)
        elif budget == "met" and self._missing and not is_broken:
            obstacles |= dict.fromkeys(self._missing, f"{self.name} gives no such output")
            unchecked += tuple(self._missing)
        if budget and (is_broken or is_blind):
            budget = "missed"
        elif budget == "met" and unchecked:
            budget = "unproven"
        changed = [each if answers.classifies else replace(each, before=None, after=None) for each in self._changed]
        is_short = budget == "unproven" and not unchecked
        return AccuracyComparison(
            name=self.name,
            baseline=baseline.name,
            metric=self._metric.name if self._metric else "divergence",
            difference=change.estimate,
            interval=interval,
            p_value=change.p_value,
            verdict="undecided" if is_blind else "worse" if is_broken else judge(interval, margin),
            samples_to_settle=None
            if is_blind or is_broken
            else count_to_settle(change.interval_at, change.samples, margin),
            budget=budget,
            agreement=answers.agreement,
            non_finite=max(self._divergence.non_finite.values(), default=0),
            divergence=self._divergence.worst,
            mean_divergence=self._divergence.mean,
            changed=tuple(changed),
            samples_to_prove=count_to_prove(change.interval_at, change.samples, -(max_drop or 0)) if is_short else None,
            overflows=bool(self._overflow),
            ruined=ruined,
            incomparable=tuple(obstacles),
            unchecked=unchecked,
            obstacle=", and ".join(dict.fromkeys(obstacles.values())) or None,
            lower_is_better=bool(self._metric and self._metric.lower_is_better),
            stand_in_labels=bool(self._meaning.stand_in),
            answer_error=answers.error,
            has_answers=self._meaning.has_answers,
        )

    def findings(self, baseline: "Tally", samples: int) -> Iterator[Finding]:
        name = self.name
        if self._overflow:
            yield self._overflow
        yield from self.answers.findings(name)
        if (noise := self._noise.worst) and (
            self is baseline or not set(self.random_nodes) <= set(baseline.random_nodes)
        ):
            size = f"by {noise:.3g}% in the worst output channel" if noise < np.inf else "in their shapes"
            yield Finding(
                "random-outputs",
                f"{name} {_drawn_at(self.random_nodes)}, so two of its own runs differ {size}. "
                "No layer is to blame for that.",
                "Export the model in evaluation mode, or with the noise as an input.",
                self.random_nodes,
            )
        if count := max([self.answers.unclassified * self.answers.classifies, *self._divergence.non_finite.values()]):
            where = f" in {outputs_text(list(self._divergence.non_finite))}" if self._divergence.non_finite else ""
            message = f"{name} gives NaN or infinity{where} on {count:,} of {samples:,} samples. They count as wrong."
            advice = "Check the data for NaN."
            advice += " `halfstep diff` finds the layer where they begin." * (self is not baseline)
            yield Finding("non-finite", message, advice)
        if misshapen := self._divergence.misshapen:
            message = (
                f"{name} gives another shape in {outputs_text(list(misshapen))} on up to {max(misshapen.values()):,} "
                f"of {samples:,} samples, so their values cannot be paired there. No layer is blamed for that."
            )
            cut = "compare models that end before the node that picks or counts, such as NonMaxSuppression."
            advice = f"For layers, {cut}" if self._metric else f"Give labels and a --task to score both, or {cut}"
            yield Finding("shape-mismatch", message, advice)
        for output, harm in self._unread.judge(self._divergence, baseline._noise)[0].items():
            message = f"{name} ruins the output {output!r}: it {harm}. Every output counts, scored or not."
            advice = "`halfstep diff` names the layers. If nothing reads this output, export the model without it."
            yield Finding("ruined-output", message, advice)
        if self._missing:
            message = f"{name} lacks {outputs_text(self._missing)}, so only the others were compared."
            yield Finding("missing-output", message, "Keep every output that your program reads.")

    def _obstacles(self, baseline: "Tally", samples: int) -> dict[str, str]:
        """The outputs whose divergence says nothing about the engine, each with the reason."""
        misshapen, obstacles = self._divergence.misshapen, {}
        for output in self._outputs:
            floor = _NEGLIGIBLE_NOISE * self._divergence.worst_in(output)
            noisy = (each for each in (baseline, self) if 0 < floor <= each._noise.worst_in(output))
            if source := next(noisy, None):
                obstacles[output] = f"{source.name} {_drawn_at(source.random_nodes)}"
            elif output in misshapen:
                obstacles[output] = f"the shapes differ on {max(misshapen.values()):,} of {samples:,} samples"
        return obstacles


def _has_values(output: np.ndarray) -> bool:
    return bool(output.size if is_text(output) else np.isfinite(output).any())


class _UnreadOutputs:
    """Outputs that the metric does not read. No score would show their loss, so they must not be ruined."""

    def __init__(
        self, baseline: NamedEngine, rival: NamedEngine, outputs: Sequence[TensorSpec], meaning: Meaning
    ) -> None:
        unread = [spec for spec in outputs if not _is_read(spec, meaning)]
        self._baseline, self._names = baseline.engine, [spec.name for spec in unread]
        # Sequences and maps have become tensors by now.
        self._ruin = Ruin([replace(spec, onnx_type=None) for spec in unread], rival.engine.precision)
        floats = [] if meaning.new_metric else [spec for spec in outputs if spec.dtype.kind == "f"]
        self._faint = {spec.name: Ruin([spec], rival.engine.precision) for spec in floats}
        """The outputs that have stayed under divergence's floor, where it understates any error."""
        self._samples = 0
        self._odd_shapes: dict[str, Shape] = {}
        """The inputs' shapes in a call where an output had another shape."""

    def add(self, one: Batch, expected: Feed, got: Feed) -> None:
        self._samples += 1
        self._ruin.add(expected, got)
        self._faint = {name: ruin for name, ruin in self._faint.items() if _is_faint(expected[name])}
        for ruin in self._faint.values():
            ruin.add(expected, got)
        if not self._odd_shapes and any(expected[name].shape != got[name].shape for name in self._names):
            self._odd_shapes = shapes_of(one.feed)

    def judge(self, divergence: Divergence, noise: Divergence) -> tuple[dict[str, str], tuple[str, ...]]:
        """The ruined outputs, each with its harm in words, and those of which it cannot be told.

        `noise` is the baseline's divergence from itself. NaN and infinity are `divergence`'s to report.
        """
        ruins = (self._ruin, *self._faint.values())
        harms = {harm.output: harm.description for ruin in ruins for harm in ruin.harms if harm.ruined}
        sized_by_inputs = infer(file_of(self._baseline).graph, self._odd_shapes).types if self._odd_shapes else {}
        ruined, unchecked = {}, []
        faint = [name for name in self._faint if name in harms]
        for name in (name for name in (*self._names, *faint) if name not in divergence.non_finite):
            misshapen = divergence.misshapen[name]
            is_noisy = noise.worst_in(name) >= _TELLING_NOISE * divergence.worst_in(name)
            if misshapen and name in sized_by_inputs:
                ruined[name] = "has another shape"
            elif 2 * misshapen > self._samples or (name in harms and (misshapen or is_noisy)):
                unchecked.append(name)
            elif name in harms:
                ruined[name] = harms[name]
        return ruined, tuple(unchecked)


def _is_faint(values: np.ndarray) -> bool:
    return bool(np.square(values, dtype=np.float64).sum() <= values.size * RMS_FLOOR**2)


def _is_read(spec: TensorSpec, meaning: Meaning) -> bool:
    """Without labels, divergence reads all but wide integers. Those are ids, and a neighbouring id is not close."""
    if meaning.new_metric:
        return spec.name in meaning.read
    return not (spec.dtype.kind in "iu" and spec.dtype.itemsize >= 4)


def random_nodes(graph: Graph) -> tuple[str, ...]:
    """The user's nodes that may draw noise. One inside a branch or loop comes with the node that holds it."""
    names: list[str] = []
    for node in filter(draws_noise, graph.nodes):
        names += [*(each.name for each in inner_random_nodes(node) if each.name), *node.user_names]
    return tuple(dict.fromkeys(names))


def _drawn_at(nodes: Sequence[str]) -> str:
    return f"draws random numbers at {listed(nodes, _NODES_SHOWN)}"
