"""The search of `optimize`, for every device.

It calibrates, and makes a ladder of plans for each narrow precision. Then, round after round, a strategy names the
candidates worth scoring, and they are scored against the baseline on held-out data, until the strategy names no more.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from halfstep import progress, results
from halfstep.backends.overflow import overflow_ignored
from halfstep.build.check.comparable import steady_outputs
from halfstep.build.pipeline import Builder
from halfstep.build.repair.repairs import MeasuredPlan
from halfstep.build.repair.steering import Steering
from halfstep.data.dataset import Dataset
from halfstep.deadline import OutOfTimeError, check_time, part_way, until
from halfstep.diagnose.diff.data_mismatch import compare_inputs
from halfstep.findings import Finding, ranked
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.evaluation import Evaluation, Memory, Scoring, evaluate, find_meaning
from halfstep.measure.figures import AccuracyComparison, LayerFigures, outputs_text
from halfstep.measure.gate import check_baseline, check_baseline_early
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.statistics import MIN_ROUNDS, passes
from halfstep.quantize.formats.table import own_precision
from halfstep.search.holdout import Holdout
from halfstep.search.ladder import Ladder

MISSES = "misses the budget"
RAISE_THE_LIMIT = "Raise --time-limit, or leave it out."
GRACE_S = 10.0
"""After Ctrl-C, the time for scoring the best plans so far, if none has been scored yet."""
_FEWEST_SCORED = 30
"""A plan that there is no time to score on this many samples is dropped."""
_CLOSING_RUNS = 5
"""Runs of the baseline that the result needs once the search has ended."""
_TUNING, _INPUTS, _CALIBRATION, _REPAIRS, _FIRST_SCORING, _FURTHER_SCORING = 0.25, 0.05, 0.2, 0.4, 0.4, 0.8
_PLANNING = 0.4
"""The share of the time left that each stage may take."""


@dataclass(frozen=True, kw_only=True)
class Candidate(NamedEngine):
    measured: MeasuredPlan
    ladder: Ladder


@dataclass(frozen=True, kw_only=True)
class ScoredCandidate(Candidate):
    metrics: dict[str, float]
    accuracy: AccuracyComparison

    @property
    def risk(self) -> float:
        """Divergence from the baseline on calibration data. Infinite if that cannot be told, which bars no plan."""
        return math.inf if self.accuracy.incomparable or self.accuracy.ruined else self.ladder.risk(self.measured)


def veto(accuracy: AccuracyComparison, strict: bool) -> str:
    """Why a score rules its candidate out, or nothing if it does not."""
    if passes(accuracy.budget, strict):
        return ""
    if accuracy.overflows:
        return "overflows FP16"
    if accuracy.non_finite:
        return "gives NaN or infinity where the baseline does not"
    if accuracy.ruined:
        return f"ruins {outputs_text(accuracy.ruined)}"
    if accuracy.unchecked:
        return "cannot be compared"
    return MISSES if accuracy.budget == "missed" else "is not proven to meet the budget"


def _untuned_by_the_limit(finding: Finding) -> Finding:
    """The search tunes every engine that it has the time for."""
    return replace(finding, advice=RAISE_THE_LIMIT) if finding.code == "untuned-target" else finding


class Strategy(Protocol):
    """What a search maximises: measured speed, or the objective of a backend that cannot be timed."""

    precisions: Sequence[str]

    def next_candidates(self) -> Sequence[Candidate]:
        """The candidates to score next, given the search's scores so far. Empty when no plan could do better."""

    def result(self) -> results.OptimizeResult:
        """The choice, once the search has ended."""


class Round(NamedTuple):
    """One pass over the held-out data. It is recorded whole, so that an interruption never leaves it half made."""

    candidates: tuple[ScoredCandidate, ...]
    evaluation: Evaluation


class Search:
    def __init__(
        self, builder: Builder, holdout: Holdout, feed: Feed, scoring: Scoring, strict: bool, deadline: float
    ) -> None:
        """`feed` is the input that engines are timed on."""
        self.builder, self.holdout, self.feed, self.strict = builder, holdout, feed, strict
        is_narrow = any(own_precision(builder.graph, node) for node in builder.graph.nodes)
        start = time.monotonic()
        self.baseline = NamedEngine(
            "original" if is_narrow else "fp32", builder.build(None, part_way(deadline, _TUNING))
        )
        self._build_s = time.monotonic() - start
        meaning = find_meaning(self.baseline, holdout.scoring, scoring.task)
        self.scoring, self._by_metric = replace(scoring, meaning=meaning), meaning.new_metric is not None
        if deadline == math.inf:
            check_baseline_early(self.baseline, holdout.scoring, self.scoring)
        self.run_s = self._time_one_run()
        self.deadline = deadline - _CLOSING_RUNS * self.run_s
        enough = part_way(self.deadline, _INPUTS)
        self.mismatches = [] if holdout.is_split else compare_inputs(holdout.calibration, holdout.scoring, enough)
        """How the calibration data differs from the held-out data."""
        self.ladders: list[Ladder] = []
        self.rounds: list[Round] = []
        self.calibration_samples = 0
        self.cut_short = self.interrupted = False
        self._samples = holdout.scoring
        """The samples that candidates are scored on: a first part, if time is short."""
        # Engines and outputs are kept, so that Ctrl-C in the middle of a round loses little.
        self.built: dict[str, Candidate] = {}
        self._memory = Memory(rivals=True)

    def run(self, strategy: Strategy) -> results.OptimizeResult:
        try:
            self._make_ladders(strategy.precisions)
            self._score(strategy.next_candidates())
            self._descend(strategy)
            if len(self._samples) < len(self.holdout.scoring):
                self._score_further()
                if self.demands_proof:
                    self._descend(strategy)
        except OutOfTimeError:
            self.cut_short = True
        except KeyboardInterrupt:
            self.interrupted = True
            if self.ladders and not self.rounds:
                with suppress(KeyboardInterrupt, OutOfTimeError):
                    self._score(strategy.next_candidates())
        self.cut_short |= any(ladder.hurried for ladder in self.ladders)
        if not self.rounds:
            self._score([])
        if self.scored:
            check_baseline(self.evaluation)
        return strategy.result()

    @property
    def scored(self) -> list[ScoredCandidate]:
        return [candidate for each in self.rounds for candidate in each.candidates]

    @property
    def evaluation(self) -> Evaluation:
        """The first round's. Every round has the same samples and the same baseline."""
        return self.rounds[0].evaluation

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @property
    def demands_proof(self) -> bool:
        """An unproven plan calls for a safer one only if no samples are left to score, and these could prove any."""
        return self.strict and self.evaluation.can_prove and len(self._samples) == len(self.holdout.scoring)

    def build(self, ladder: Ladder, measured: MeasuredPlan) -> Candidate:
        plan, widened = measured.plan, measured.adjustments.widened
        wide = next((decision.precision for decision in widened.values()), "")
        name = plan.precision + "+rows" * (measured.repairs != ladder.top.repairs)
        name += f"+{len(widened)}x{wide}" if widened else ""
        if name not in self.built:
            # Compiling cannot be stopped. Later plans reuse the first ones' kernels.
            if self.seconds_left <= (0 if self.rounds else self._build_s):
                raise OutOfTimeError
            engine = self.builder.build(plan, part_way(self.deadline, _TUNING))
            self.built[name] = Candidate(name, engine, measured=measured, ladder=ladder)
        return self.built[name]

    def figures(self, engine: NamedEngine, reason: str, layers: tuple[LayerFigures, ...]) -> results.Candidate:
        """What the result says of the baseline or of a candidate, without times."""
        figures = results.Candidate(
            name=engine.name,
            precision=engine.engine.precision,
            calibrator=None,
            median_ms=math.nan,
            metrics=self.evaluation.engines[0].metrics if engine is self.baseline else {},
            bench=None,
            eval=None,
            reason=reason,
            layers=layers,
        )
        if isinstance(engine, Candidate):
            measured = engine.measured
            widened = tuple(measured.adjustments.widened)
            figures = replace(figures, calibrator=measured.plan.calibrator, repairs=measured.repairs, widened=widened)
        if isinstance(engine, ScoredCandidate):
            figures = replace(figures, metrics=engine.metrics, eval=engine.accuracy)
        return figures

    def result(
        self,
        winner: ScoredCandidate | None,
        unproven: ScoredCandidate | None,
        candidates: Sequence[results.Candidate],
        findings: Sequence[Finding],
    ) -> results.OptimizeResult:
        """Without times or a diagnosis. `unproven` would have won, had the choice not been strict."""
        chosen = winner or self.baseline
        return results.OptimizeResult(
            chosen=chosen.name,
            budget=(winner and winner.accuracy.budget) or "met",
            candidates=tuple(candidates),
            plans_scored=len(self.scored),
            max_drop=self.scoring.max_drop or 0,
            samples=self.evaluation.samples,
            calibration_samples=self.calibration_samples,
            rounds=0,
            timings_cached=False,
            shapes=dict(self.builder.shapes),
            device=chosen.engine.device,
            threads=chosen.engine.threads,
            diagnosed=None,
            layers=(),
            culprits=(),
            output=None,
            engine=chosen.engine,
            unproven=unproven.name if unproven else None,
            samples_to_prove=unproven.accuracy.samples_to_prove if unproven else None,
            findings=ranked(map(_untuned_by_the_limit, findings)),
        )

    def early_stop(self) -> list[Finding]:
        """What Ctrl-C or the time limit left undone, if anything."""
        visited, held_out = self.evaluation.visited, len(self.holdout.scoring)
        stages = ("Calibration", self.calibration_samples, self.holdout.offered), ("Scoring", visited, held_out)
        seen = "".join(f" {stage} saw {used:,} of {all_:,} samples." for stage, used, all_ in stages if used < all_)
        if self.interrupted:
            message = f"Ctrl-C stopped the search, and this is the best engine so far.{seen}"
            return [Finding("interrupted", message, "Run it again to the end.")]
        if self.cut_short or visited < held_out:
            message = "To be sure to end within --time-limit, the search did less, and may have missed a faster engine."
            return [Finding("time-limit", message + seen, RAISE_THE_LIMIT)]
        return []

    @overflow_ignored()
    def _time_one_run(self) -> float:
        start = time.perf_counter()
        self.baseline.engine.run(self.feed)
        return max(time.perf_counter() - start, 1e-9)

    def _make_ladders(self, precisions: Sequence[str]) -> None:
        builder, calibration = self.builder, self.holdout.calibration
        fewest_batches = min(_FEWEST_SCORED, len(self._samples)) / (self.scoring.batch or 1)
        first_round_s = 2 * (MIN_ROUNDS + fewest_batches) * self.run_s
        if self.seconds_left < self._build_s + first_round_s / 2:  # Not even if a narrow engine ran in no time.
            raise OutOfTimeError
        statistics = builder.calibrate(calibration, part_way(self.deadline, _CALIBRATION))
        self.calibration_samples = min(statistics.samples, len(calibration))
        self.cut_short = statistics.samples < self.holdout.offered
        planner = builder.planner(statistics)
        focus = steady_outputs(planner.structure, calibration.shapes) if self._by_metric else ()
        task = self.scoring.task if self._by_metric else None
        steering = Steering(self.baseline, planner.structure, calibration, focus, task)
        budget = None if self._by_metric else self.scoring.max_drop
        ladders = []
        for precision in progress.track(precisions, "Planning"):
            check_time(self.deadline)
            try:
                with until(part_way(self.deadline, _PLANNING)):
                    ladders.append(Ladder(precision, planner, steering, budget))
            except OutOfTimeError:
                self.cut_short = True
        self.ladders = [ladder for ladder in ladders if ladder.narrows]
        repairs_end = part_way(self.deadline - first_round_s, _REPAIRS)
        try:
            for ladder in reversed(self.ladders):  # INT8's repairs take longest, so they come last.
                ladder.repair(builder.calibrator is None, self.scoring.max_drop or 0, repairs_end)
        except OutOfTimeError:
            self.cut_short = True
        self.cut_short |= steering.hurried

    def _descend(self, strategy: Strategy) -> None:
        """Down the ladders, until no plan could beat the winner."""
        try:
            while candidates := strategy.next_candidates():
                self._score(candidates)
        except OutOfTimeError:
            self.cut_short = True

    def _score(self, candidates: Sequence[Candidate]) -> None:
        """All candidates are scored on the same samples, or not at all. The first leave time for safer ones."""
        enough = math.inf if self.rounds else part_way(self.deadline, _FIRST_SCORING)
        if self.interrupted:
            enough = min(enough, time.monotonic() + (GRACE_S if candidates else 0))
        with until(self.deadline if candidates else math.inf):
            scored = self._evaluate(candidates, self._samples, enough, _FEWEST_SCORED if candidates else 1)
        self._samples = self._samples.subset(range(scored.evaluation.visited))
        self.rounds.append(scored)

    def _score_further(self) -> None:
        """On as much of the remaining data as there is time for."""
        data, enough = self.holdout.scoring, part_way(self.deadline, _FURTHER_SCORING)
        with until(self.deadline):
            scored = self._evaluate(self.scored, data, enough, self.evaluation.samples)
        self._samples = data.subset(range(scored.evaluation.visited))
        self.rounds = [scored]

    def _evaluate(self, candidates: Sequence[Candidate], data: Dataset, enough: float, least: int) -> Round:
        engines, seen = [self.baseline, *candidates], self.holdout.seen
        found = evaluate(engines, data, self.scoring, skip=seen, deadline=enough, least=least, memory=self._memory)
        scored = (
            ScoredCandidate(
                each.name,
                each.engine,
                measured=each.measured,
                ladder=each.ladder,
                metrics=score.metrics,
                accuracy=accuracy,
            )
            for each, score, accuracy in zip(candidates, found.engines[1:], found.comparisons, strict=True)
        )
        return Round(tuple(scored), found)
