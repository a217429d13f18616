"""The heart of `optimize`: search for plans, time and score their engines, and choose one."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from halfstep import progress
from halfstep.arguments.task import shapes_of
from halfstep.backends.overflow import overflow_ignored
from halfstep.build.pipeline import Builder
from halfstep.build.repair.costs import measure_costs
from halfstep.build.repair.kept_timings import KeptTimings, Table
from halfstep.build.repair.repairs import Draft
from halfstep.build.repair.steering import Steering
from halfstep.data.dataset import Dataset
from halfstep.deadline import OutOfTimeError, part_way, until
from halfstep.ir.graph import Feed
from halfstep.measure.accuracy.evaluation import Evaluation, Memory, Scoring, evaluate, find_meaning
from halfstep.measure.entrants import Entrant
from halfstep.measure.gate import check_baseline, check_baseline_early
from halfstep.measure.speed.latency import SECONDS_EACH, time_entrants
from halfstep.measure.speed.speedup import MIN_ROUNDS, compare_speed
from halfstep.quantize.formats.narrow_models import own_precision
from halfstep.quantize.formats.table import HALVES
from halfstep.quantize.planning.planner import Planner
from halfstep.search.choice import Choice, Contender, choose, veto
from halfstep.search.focus import before_decisions, ruined_alone
from halfstep.search.holdout import Holdout
from halfstep.search.ladder import Ladder
from halfstep.timer import Timing

_GRACE_S = 10.0
"""After Ctrl-C, the time for scoring the best plan so far, if none has been scored yet."""
_FEWEST_SCORED = 30
"""A plan that there is no time to score on this many samples is dropped."""
_USUAL_ROUNDS = 30
_LONG_TIMING_S = 10.0
"""Slow calls vary little, so a timing that would take longer than this gets fewer rounds."""
_CLOSING_RUNS = 5
"""Of the baseline: what the result needs once the search has ended."""
_TUNING, _CALIBRATION, _REPAIRS, _TIMING, _FIRST_SCORING = 0.25, 0.2, 0.4, 0.2, 0.4
"""The share of the time left that each stage may take."""


@dataclass(frozen=True, kw_only=True)
class Proposal(Entrant):
    draft: Draft
    ladder: Ladder


@dataclass(frozen=True)
class Standings:
    """Replaced whole after each round, so that an interruption never leaves it half made."""

    proposals: tuple[Proposal, ...]
    timings: Sequence[Timing]
    """The baseline's, then each proposal's."""
    timings_cached: bool
    evaluation: Evaluation
    contenders: Sequence[Contender]
    choice: Choice

    @property
    def unproven(self) -> Contender | None:
        """The winner had the choice not been strict, if that is another."""
        lenient = choose(self.contenders, strict=False).winner
        return None if lenient is self.choice.winner else lenient


class Contest:
    def __init__(
        self, builder: Builder, holdout: Holdout, feed: Feed, scoring: Scoring, strict: bool, deadline: float
    ) -> None:
        self.holdout, self.feed = holdout, feed
        self._builder, self._strict = builder, strict
        is_narrow = any(own_precision(builder.graph, node) for node in builder.graph.nodes)
        start = time.monotonic()
        self.baseline = Entrant("original" if is_narrow else "fp32", builder.build(None, part_way(deadline, _TUNING)))
        self._build_s = time.monotonic() - start
        meaning = find_meaning(self.baseline, holdout.scoring, scoring.task)
        self.scoring, self._by_metric = replace(scoring, meaning=meaning), meaning.new_metric is not None
        if deadline == math.inf:
            check_baseline_early(self.baseline, holdout.scoring, self.scoring)
        self._run_s = self._time_one_run()
        self.deadline = deadline - _CLOSING_RUNS * self._run_s
        self._scored = holdout.scoring
        """The samples that plans are scored on: a first part, if time is short."""
        self._kept = KeptTimings(builder.target, self.baseline.engine, shapes_of(feed))
        # What a round of judging has done is kept, so that Ctrl-C in the middle of it loses little.
        self._memory = Memory(rivals=True)
        self._built: dict[str, Proposal] = {}
        self._timed: dict[int, tuple[list[Timing], bool]] = {}
        self._ladders: list[Ladder] = []
        self._standings: Standings | None = None
        self.calibration_samples = 0
        self.cut_short = self.interrupted = False

    def run(self) -> Standings:
        try:
            self._search()
        except OutOfTimeError:
            self.cut_short = True
        except KeyboardInterrupt:
            self.interrupted = True
            if self._standings is None and self._ladders:
                with suppress(KeyboardInterrupt, OutOfTimeError):
                    self._judge(self._tops())
        standings = self._standings or self._judge([])
        if standings.proposals:
            check_baseline(standings.evaluation)
        return standings

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def rounds_that_fit(self, engines: int, seconds: float, least: int, most: int) -> int:
        return max(int(min(seconds / (engines * self._run_s), most)), least)

    @overflow_ignored()
    def _time_one_run(self) -> float:
        start = time.perf_counter()
        self.baseline.engine.run(self.feed)
        return max(time.perf_counter() - start, 1e-9)

    def _search(self) -> None:
        calibration = self.holdout.calibration
        fewest_batches = min(_FEWEST_SCORED, len(self._scored)) / (self.scoring.batch or 1)
        judging_s = 2 * (MIN_ROUNDS + fewest_batches) * self._run_s
        if self.seconds_left < self._build_s + judging_s / 2:  # Not even if a narrow engine ran in no time.
            raise OutOfTimeError
        statistics = self._builder.calibrate(calibration, part_way(self.deadline, _CALIBRATION))
        self.calibration_samples = min(statistics.samples, len(calibration))
        self.cut_short = statistics.samples < self.holdout.offered
        planner = self._builder.planner(statistics)
        focus = before_decisions(planner.structure, calibration.shapes) if self._by_metric else ()
        steering = Steering(self.baseline, planner.structure, calibration, focus)
        fast = self._builder.target.open_backend(self._builder.graph).fast_precisions
        budget = None if self._by_metric else self.scoring.max_drop
        with until(self.deadline):
            precisions = progress.track(["int8", *(each for each in ("fp8", *HALVES) if each in fast)], "Planning")
            ladders = [Ladder(each, planner, steering, budget) for each in precisions]
        self._ladders = [ladder for ladder in ladders if ladder.narrows]
        repairs_end = part_way(self.deadline - judging_s, _REPAIRS)
        try:
            for ladder in reversed(self._ladders):  # INT8's repairs take longest, so they come last.
                ladder.repair(self._builder.settings.calibrator is None, repairs_end)
        except OutOfTimeError:
            self.cut_short = True
        self.cut_short |= steering.hurried
        standings = self._descend(self._judge(self._tops()), planner)
        if len(self._scored) < len(self.holdout.scoring):
            standings = self._score_further(standings)
            if self._demands_proof(standings):
                self._descend(standings, planner)
        self.cut_short |= steering.hurried

    def _descend(self, standings: Standings, planner: Planner) -> Standings:
        """Down the ladders, until no plan could beat the winner."""
        try:
            while drafts := list(self._next_drafts(standings, planner)):
                standings = self._judge(drafts)
        except OutOfTimeError:
            self.cut_short = True
        return standings

    def _demands_proof(self, standings: Standings) -> bool:
        """An unproven plan calls for a safer one only if no samples are left to score, and these could prove any."""
        return self._strict and standings.evaluation.can_prove and len(self._scored) == len(self.holdout.scoring)

    def _tops(self) -> list[tuple[Ladder, Draft]]:
        return [(ladder, ladder.top) for ladder in self._ladders]

    def _next_drafts(self, standings: Standings, planner: Planner) -> Iterator[tuple[Ladder, Draft]]:
        """From each ladder, a plan that could beat the present winner."""
        results = list(zip(standings.proposals, standings.contenders, strict=True))
        strict = self._demands_proof(standings)
        winner = choose(standings.contenders, strict).winner
        to_beat = winner.speed.speedup if winner else 1.0
        sound = [(p, c) for p, c in results if c.speed.verdict == "faster" and not veto(c.accuracy, strict)]
        halves = [p for p, _ in sound if p.draft is p.ladder.top and p.engine.precision in HALVES]
        for ladder in self._ladders:
            ours = [(proposal, contender) for proposal, contender in results if proposal.ladder is ladder]
            (top, first), (_, latest) = ours[0], ours[-1]
            wide = halves[0] if halves and top.engine.precision not in HALVES else self.baseline
            failed = latest.speed.verdict == "faster" and latest.speed.speedup > to_beat
            ruined = ruined_alone(planner.structure.graph, first.accuracy, self.scoring.max_drop or 0)
            if failed and ruined and latest is first:
                steering = Steering(self.baseline, planner.structure, self.holdout.calibration, ruined)
                ladder.steer_by(steering, self.deadline)
            if failed or top.draft.noise is not None:
                costs = partial(measure_costs, top.engine, wide.engine, top.draft.plan, planner.structure)
                with until(self.deadline), overflow_ignored():
                    ladder.order_layers(wide.engine.precision, partial(costs, self.feed, self._kept), self.deadline)
                longest = first.speed.speedup / to_beat
                draft = ladder.faster(min(longest, 1), self.deadline)
                if draft := draft or (ladder.safer(longest, self.deadline) if failed else None):
                    yield ladder, draft

    def _judge(self, drafts: Sequence[tuple[Ladder, Draft]]) -> Standings:
        earlier = self._standings
        new = [self._proposal(ladder, draft) for ladder, draft in drafts]
        proposals = (*(earlier.proposals if earlier else ()), *new)
        with until(self.deadline if new else math.inf):
            if len(proposals) not in self._timed:
                self._timed[len(proposals)] = self._time([self.baseline, *proposals])
            return self._rank(proposals, self._score(new, earlier.evaluation if earlier else None))

    def _rank(self, proposals: tuple[Proposal, ...], evaluation: Evaluation) -> Standings:
        timings, cached = self._timed[len(proposals)]
        contenders = [
            Contender(
                each.name,
                math.inf if accuracy.incomparable or accuracy.ruined else each.ladder.risk(each.draft),
                compare_speed((self.baseline.name, each.name), timings[0], timing),
                accuracy,
            )
            for each, timing, accuracy in zip(proposals, timings[1:], evaluation.comparisons, strict=True)
        ]
        self._standings = Standings(
            proposals, timings, cached, evaluation, contenders, choose(contenders, self._strict)
        )
        return self._standings

    def _proposal(self, ladder: Ladder, draft: Draft) -> Proposal:
        if (name := draft_name(draft)) not in self._built:
            # Compiling cannot be stopped. Later plans reuse the first ones' kernels.
            if self.seconds_left <= (0 if self._standings else self._build_s):
                raise OutOfTimeError
            engine = self._builder.build(draft.plan, part_way(self.deadline, _TUNING))
            self._built[name] = Proposal(name, engine, draft=draft, ladder=ladder)
        return self._built[name]

    @overflow_ignored()
    def _time(self, entrants: Sequence[Entrant]) -> tuple[list[Timing], bool]:
        """Only a cache that the user named answers for whole engines: the default one would keep a bad day for ever."""

        def measure() -> list[Timing]:
            count, seconds = len(entrants), min(self.seconds_left, _GRACE_S if self.interrupted else math.inf) * _TIMING
            wanted = self.rounds_that_fit(count, _LONG_TIMING_S, 2 * MIN_ROUNDS, _USUAL_ROUNDS)
            rounds = self.rounds_that_fit(count, seconds, MIN_ROUNDS if count > 1 else 1, wanted)
            return time_entrants(
                entrants,
                [self.feed] * count,
                rounds=rounds if rounds < _USUAL_ROUNDS else None,
                seconds_each=min(SECONDS_EACH, seconds / count),
            )

        def medians() -> Table:
            return [timing.round_medians for timing in measure()]

        if self._builder.target.timing_cache is None or len(entrants) == 1:
            return measure(), False
        table, cached = self._kept.recall("rounds", [each.engine for each in entrants], medians)
        return [Timing([], [[seconds] for seconds in row]) for row in table], cached

    def _score(self, new: Sequence[Proposal], earlier: Evaluation | None) -> Evaluation:
        """All candidates are scored on the same samples, or not at all. The first leave time for safer ones."""
        if earlier:
            return earlier.joined(self._evaluate(new, self._scored))
        enough = part_way(self.deadline, _FIRST_SCORING)
        if self.interrupted:
            enough = min(enough, time.monotonic() + (_GRACE_S if new else 0))
        found = self._evaluate(new, self._scored, enough, _FEWEST_SCORED if new else 1)
        self._scored = self._scored.subset(range(found.visited))
        return found

    def _score_further(self, standings: Standings) -> Standings:
        """On as much of the remaining data as there is time for."""
        data, scored = self.holdout.scoring, standings.evaluation.samples
        with until(self.deadline):
            found = self._evaluate(standings.proposals, data, part_way(self.deadline, 0.8), scored)
        self._scored = data.subset(range(found.visited))
        return self._rank(standings.proposals, found)

    def _evaluate(
        self, rivals: Sequence[Proposal], data: Dataset, enough: float = math.inf, least: int = 1
    ) -> Evaluation:
        entrants, seen = [self.baseline, *rivals], self.holdout.seen
        return evaluate(entrants, data, self.scoring, skip=seen, deadline=enough, least=least, memory=self._memory)


def draft_name(draft: Draft) -> str:
    widened = draft.adjustments.widened
    wide = next((decision.precision for decision in widened.values()), "")
    return f"{draft.plan.precision}+{len(widened)}x{wide}" if widened else draft.plan.precision
