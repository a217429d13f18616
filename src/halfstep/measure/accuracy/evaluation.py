"""Scores engines on the same samples, in one streaming pass."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.backends.overflow import overflow_ignored
from halfstep.data.dataset import Batch, Dataset, real_rows
from halfstep.deadline import check_time
from halfstep.errors import Fp16OverflowError
from halfstep.findings import Finding
from halfstep.ir.graph import Feed
from halfstep.jobs import Job
from halfstep.measure.accuracy.divergence import as_tensor
from halfstep.measure.accuracy.metrics import Meaning, interpret
from halfstep.measure.accuracy.padding import Padding
from halfstep.measure.accuracy.scored_output import Probe
from halfstep.measure.accuracy.tally import Row, Tally
from halfstep.measure.accuracy.unrelated_outputs import RowCheck
from halfstep.measure.figures import AccuracyComparison, EngineAccuracy
from halfstep.measure.named_engines import NamedEngine, Runner
from halfstep.measure.statistics import ACCURACY_MARGIN
from halfstep.runtime.introspect import file_of
from halfstep.tasks.resemblance import LOOKS
from halfstep.tasks.task import Task

_PROBED = 8
_REMEMBERED_BYTES = 512 << 20
_ARRAY_BYTES = 512
"""What Python spends on remembering an array, beside its values."""


@dataclass(frozen=True)
class Scoring:
    task: Task | None = None
    batch: int | None = None
    margin: float = ACCURACY_MARGIN
    max_drop: float | None = None
    seed: int = 0
    decode: bool = True
    """False leaves labels and classes alone, and measures only divergence."""
    meaning: Meaning | None = None
    """For engines built from one model, which share it in every pass. Otherwise each pass finds it."""


@dataclass(frozen=True)
class Evaluation:
    samples: int
    duplicates: int
    skipped: int
    engines: tuple[EngineAccuracy, ...]
    comparisons: tuple[AccuracyComparison, ...]
    findings: tuple[Finding, ...]
    saved: tuple[RowCheck, ...] = ()
    baseline_fault: str = ""
    """Why the baseline can prove nothing, if that is so."""
    can_prove: bool = True
    """False if the samples are too few to meet the budget even with the baseline's own answers."""

    @property
    def visited(self) -> int:
        return self.samples + self.duplicates + self.skipped


class Memory:
    """Outputs from earlier passes over the same data, as far as they fit: the baseline's, and if asked its rivals'."""

    def __init__(self, *, rivals: bool = False) -> None:
        self._rivals = rivals
        self._outputs: dict[tuple[str | bytes, ...], dict[str, np.ndarray]] = {}
        self._bytes = 0

    def recall(self, name: str, batch: Batch) -> dict[str, np.ndarray]:
        return self._outputs.get((name, *batch.digests), {})

    def keep(self, name: str, batch: Batch, outputs: dict[str, np.ndarray], is_baseline: bool) -> None:
        if (is_baseline or self._rivals) and self._bytes < _REMEMBERED_BYTES:
            self._outputs[name, *batch.digests] = outputs
            self._bytes += sum(_ARRAY_BYTES + getattr(value, "nbytes", 0) for value in outputs.values())


class _Visit(NamedTuple):
    batch: Batch
    start: int
    fresh: list[int]
    """The rows of samples that are neither repeats nor to be skipped."""
    outputs: list[dict[str, np.ndarray]]
    """Each engine's. Empty where it has yet to run."""

    @property
    def to_run(self) -> list[int]:
        return [place for place, outputs in enumerate(self.outputs) if not outputs]


def evaluate(
    engines: Sequence[NamedEngine],
    dataset: Dataset,
    scoring: Scoring,
    *,
    skip: Collection[bytes] = (),
    deadline: float = math.inf,
    least: int = 1,
    memory: Memory | None = None,
) -> Evaluation:
    """Passes over samples whose digests are in `skip`. Stops at `deadline`, once it has scored `least`."""
    meaning = scoring.meaning or (find_meaning(engines[0], dataset, scoring.task) if scoring.decode else Meaning())
    baseline, *rivals = tallies = [Tally(named, engines[0], meaning) for named in engines]
    for tally in tallies if scoring.meaning is None else ():
        tally.answers.find_threshold(_probes(partial(_outputs_at, tally), dataset))
    rerun = [place for place, tally in enumerate(tallies) if tally.random_nodes and rivals and scoring.decode]
    live = next(place for place, named in enumerate(engines) if not named.saved)
    padding = Padding(file_of(engines[0].engine).graph)
    scored = visited = skipped = 0
    visits = _visits(dataset.batches(scoring.batch), tallies, skip, memory)
    description = "Scoring" if scoring.decode else "Comparing outputs"
    for batch, start, fresh, outputs in progress.track(
        _completed(visits, tallies, memory), description, len(dataset), lambda each: each.batch.count
    ):
        check_time()
        scored += len(fresh)
        visited += batch.count
        skipped += sum(digest in skip for digest in batch.digests)
        again = {place: _outputs_at(tallies[place], batch, start) for place in rerun if fresh}
        for index in fresh:
            one = _alone(batch, index)
            rows = [Row(row := _row(each, batch, index), padding.strip(one.feed, row)) for each in outputs]
            for place, second in again.items():
                tallies[place].add_second_run(rows[place].unpadded, padding.strip(one.feed, _row(second, batch, index)))
            for tally, each in zip(tallies, rows, strict=True):
                tally.add(one, each, baseline, rows[0])
            for rival, each in zip(rivals, rows[1:], strict=True):
                rival.note_change(batch.samples[index], start + index, each.unpadded, baseline, rows[0].unpadded)
            for tally, each in zip(tallies, rows, strict=True):
                tally.check_row(start + index, each.unpadded, tallies[live], rows[live].unpadded)
        if scored >= least and time.monotonic() > deadline:
            break
    for tally in tallies:
        tally.finish(baseline)
    findings = [finding for tally in tallies for finding in tally.findings(baseline, scored)]
    findings += _about_meaning(meaning, dataset) if scoring.decode else ()
    findings += baseline.doubt_budget(scoring.max_drop)
    checks = [tally.checker.conclude() for tally in tallies if tally.checker]
    findings += [finding for _, found in checks for finding in found]
    comparisons = tuple(rival.against(baseline, scoring.margin, scoring.max_drop, scoring.seed) for rival in rivals)
    saved = tuple(check for check, _ in checks)
    return Evaluation(
        samples=scored,
        duplicates=visited - skipped - scored,
        skipped=skipped,
        engines=tuple(tally.figures() for tally in tallies),
        comparisons=comparisons,
        findings=tuple(findings),
        saved=saved,
        baseline_fault=baseline.fault_as_baseline(),
        can_prove=baseline.can_prove(scoring.max_drop),
    )


def find_meaning(baseline: NamedEngine, dataset: Dataset, task: Task | None) -> Meaning:
    """It runs the model, and so fails early on a task that does not fit."""
    tensors = [spec.name for spec in baseline.engine.outputs if spec.onnx_type is None]

    def run(batch: Batch, _: int = 0) -> Feed:
        outputs = baseline.engine.run(batch.feed)
        return real_rows({name: outputs[name] for name in tensors}, batch)

    # The outputs for a single token look like a classifier's, so the largest of the first samples is asked.
    batch = max(islice(dataset.batches(), _PROBED), key=lambda each: sum(value.size for value in each.feed.values()))
    meaning = interpret(
        Probe(_alone(batch, 0), _row(run(batch), batch, 0)), lambda: _probes(run, dataset), dataset, task
    )
    if meaning.new_metric:
        meaning.new_metric()  # It fails if its package is missing.
    return meaning


def _about_meaning(meaning: Meaning, dataset: Dataset) -> Iterator[Finding]:
    if task := meaning.likely_task:
        message = f"The outputs look like {LOOKS[task]}, but no task says so, and they were only compared as numbers."
        yield Finding("no-task", message, f"Judge them by their own metric with: --task {task}")
    elif dataset.labelled and not meaning.uses_labels:
        if meaning.task and meaning.new_metric:
            cause = f"they are not of the kind that --task {meaning.task.name} scores by"
        else:
            cause = "without a task that decodes the outputs, only a classifier's classes can be scored"
        advice = "To score by them, give --task FILE.py:NAME with a score(answer, label)."
        yield Finding("labels-unused", f"The labels were not used: {cause}.", advice)


def _probes(run: Callable[[Batch, int], Feed], dataset: Dataset) -> Iterator[Probe]:
    """One sample at a time, in random order. `run` also gets the sample's position."""
    for position in np.random.default_rng(0).permutation(len(dataset)).tolist():
        one = next(dataset.subset([position]).batches())
        yield Probe(_alone(one, 0), _row(run(one, position), one, 0))


@overflow_ignored()
def _outputs_at(tally: Tally, batch: Batch, start: int) -> Feed:
    return tally.replay(start, start + batch.count) or real_rows(tally.runner.run(batch.feed), batch)


def _visits(
    batches: Iterable[Batch], tallies: Sequence[Tally], skip: Collection[bytes], memory: Memory | None
) -> Iterator[_Visit]:
    seen: set[bytes] = set()
    start = 0
    for batch in batches:
        digests = batch.digests
        fresh = {digest: digests.index(digest) for digest in digests if not (digest in seen or digest in skip)}
        seen.update(fresh)
        known = [
            tally.replay(start, start + batch.count) or (memory.recall(tally.name, batch) if memory else {})
            for tally in tallies
            if fresh
        ]
        yield _Visit(batch, start, list(fresh.values()), known)
        start += batch.count


def _completed(visits: Iterable[_Visit], tallies: Sequence[Tally], memory: Memory | None) -> Iterator[_Visit]:
    """With every engine's outputs. Only this part is shared with a cluster: they are counted here, in order."""
    job: Job[_Visit, list[tuple[Feed, Finding | None]]] = Job(
        "Scoring",
        partial(_run_engines, [tally.runner for tally in tallies]),
        argument=lambda visit: (visit.to_run, visit.batch.feed if visit.to_run else {}),
        trial=lambda visit: (range(len(tallies)), visit.batch.feed),
    )
    for visit, results in job.results(visits):
        for place, (result, overflow) in zip(visit.to_run, results, strict=True):
            visit.outputs[place] = outputs = real_rows(result, visit.batch)
            if overflow:
                tallies[place].note_overflow(overflow)
            elif memory:
                memory.keep(tallies[place].name, visit.batch, outputs, is_baseline=place == 0)
        yield visit


def _run_engines(runners: Sequence[Runner], request: tuple[Iterable[int], Feed]) -> list[tuple[Feed, Finding | None]]:
    places, feed = request
    return [_run_rival(runners[place], feed) if place else (runners[0].run(feed), None) for place in places]


def _run_rival(runner: Runner, feed: Feed) -> tuple[Feed, Finding | None]:
    """An overflow fails this engine alone, and the others are still judged."""
    try:
        return runner.run(feed), None
    except Fp16OverflowError as error:
        with overflow_ignored():
            return runner.run(feed), Finding("overflow", str(error), "`halfstep diff` shows by how much.", error.nodes)


def _alone(batch: Batch, index: int) -> Batch:
    return Batch([batch.samples[index]], batch.batching, 1)


def _row(outputs: Feed, batch: Batch, index: int) -> Feed:
    """One sample's outputs, as a batch of one. An output without a row for each sample is shared by all."""
    tensors = {name: as_tensor(value) for name, value in outputs.items()}
    return {
        name: value[index : index + 1] if value.shape[:1] == (batch.count,) else value
        for name, value in tensors.items()
    }
