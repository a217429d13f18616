"""The heart of `optimize`: search for plans, time and score their engines, and choose one."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from halfstep.api.builder import Builder
from halfstep.api.samples import shapes_of
from halfstep.diagnose.costs import measure_costs
from halfstep.diagnose.repairs import Draft
from halfstep.diagnose.search import Ladder
from halfstep.diagnose.steering import OutOfTimeError, Steering
from halfstep.diagnose.timings import KeptTimings, Table
from halfstep.measure.benchmark import SECONDS_EACH, time_entrants
from halfstep.measure.choice import Choice, Contender, choose
from halfstep.measure.entrants import Entrant
from halfstep.measure.evaluation import Evaluation, Memory, Scoring, evaluate, has_metric
from halfstep.measure.holdout import Holdout
from halfstep.measure.speed import MIN_ROUNDS, compare_speed
from halfstep.model.graph import Feed
from halfstep.precision.narrow_models import own_precision
from halfstep.precision.plan import HALVES
from halfstep.precision.planner import Planner
from halfstep.timer import Timing

_GRACE_S = 10.0
"""After Ctrl-C, the time for scoring the best plan so far, if none has been scored yet."""
_FEWEST_SCORED = 30
"""A plan is scored on this many samples, however late it is."""
_USUAL_ROUNDS = 30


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


class Contest:
    def __init__(
        self, builder: Builder, holdout: Holdout, feed: Feed, scoring: Scoring, strict: bool, deadline: float
    ) -> None:
        self.holdout, self.feed, self.scoring, self.deadline = holdout, feed, scoring, deadline
        self._builder, self._strict = builder, strict
        is_narrow = any(own_precision(builder.graph, node) for node in builder.graph.nodes)
        self.baseline = Entrant("original" if is_narrow else "fp32", builder.build(None))
        self._by_metric = has_metric(self.baseline, holdout.scoring, scoring.task)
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
            self.deadline = min(self.deadline, time.monotonic() + _GRACE_S)
            if self._standings is None and self._ladders:
                with suppress(KeyboardInterrupt):
                    self._judge(self._tops())
        return self._standings or self._judge([])

    def _search(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
        calibration = self.holdout.calibration
        statistics = self._builder.calibrate(calibration, self._part_way(0.2))
        self.calibration_samples = min(statistics.samples, len(calibration))
        self.cut_short = statistics.samples < len(calibration)
        planner = self._builder.planner(statistics)
        steering = Steering(self.baseline, planner.structure, calibration)
        fast = self._builder.target.open_backend(self._builder.graph).fast_precisions
        budget = None if self._by_metric else self.scoring.max_drop
        ladders = [Ladder(each, planner, steering, budget) for each in ("int8", *HALVES) if each in ("int8", *fast)]
        self._ladders = [ladder for ladder in ladders if ladder.narrows]
        repairs_end = self._part_way(0.35)
        try:
            for ladder in reversed(self._ladders):  # INT8's repairs take longest, so they come last.
                ladder.repair(self._builder.settings.calibrator is None, repairs_end)
        except OutOfTimeError:
            self.cut_short = True
        standings = self._judge(self._tops())
        while drafts := list(self._next_drafts(standings, planner)):
            standings = self._judge(drafts)

    def _tops(self) -> list[tuple[Ladder, Draft]]:
        return [(ladder, ladder.top) for ladder in self._ladders]

    def _next_drafts(self, standings: Standings, planner: Planner) -> Iterator[tuple[Ladder, Draft]]:
        """From each ladder, a plan that could beat the present winner."""
        results = list(zip(standings.proposals, standings.contenders, strict=True))
        to_beat = standings.choice.winner.speed.speedup if standings.choice.winner else 1.0
        sound = [(p, c) for p, c in results if c.speed.verdict == "faster" and c.accuracy.budget != "missed"]
        halves = [p for p, _ in sound if p.draft is p.ladder.top and p.engine.precision in HALVES]
        for ladder in self._ladders:
            ours = [(proposal, contender) for proposal, contender in results if proposal.ladder is ladder]
            (top, first), (_, latest) = ours[0], ours[-1]
            wide = halves[0] if halves and top.engine.precision == "int8" else self.baseline
            failed = latest.speed.verdict == "faster" and latest.speed.speedup > to_beat
            if failed or top.draft.noise is not None:
                costs = partial(measure_costs, top.engine, wide.engine, top.draft.plan, planner.structure)
                ladder.order_layers(wide.engine.precision, partial(costs, self.feed, self._kept), self.deadline)
                draft = ladder.faster(self.deadline)
                if draft := draft or (ladder.safer(first.speed.speedup / to_beat, self.deadline) if failed else None):
                    yield ladder, draft

    def _judge(self, drafts: Sequence[tuple[Ladder, Draft]]) -> Standings:
        earlier = self._standings
        new = [self._proposal(ladder, draft) for ladder, draft in drafts]
        proposals = (*(earlier.proposals if earlier else ()), *new)
        if len(proposals) not in self._timed:
            self._timed[len(proposals)] = self._time([self.baseline, *proposals])
        timings, cached = self._timed[len(proposals)]
        evaluation = self._score(new, earlier.evaluation if earlier else None)
        contenders = [
            Contender(p.name, p.ladder.risk(p.draft), compare_speed((self.baseline.name, p.name), timings[0], t), found)
            for p, t, found in zip(proposals, timings[1:], evaluation.comparisons, strict=True)
        ]
        self._standings = Standings(
            proposals, timings, cached, evaluation, contenders, choose(contenders, self._strict)
        )
        return self._standings

    def _proposal(self, ladder: Ladder, draft: Draft) -> Proposal:
        if (name := draft_name(draft)) not in self._built:
            self._built[name] = Proposal(name, self._builder.build(draft.plan), draft=draft, ladder=ladder)
        return self._built[name]

    def _time(self, entrants: Sequence[Entrant]) -> tuple[list[Timing], bool]:
        """Only a cache that the user named answers for whole engines: the default one would keep a bad day for ever."""

        def measure() -> list[Timing]:
            feeds, seconds = [self.feed] * len(entrants), max(self.deadline - time.monotonic(), 0) / 4
            rounds = None
            if math.isfinite(seconds):
                start = time.monotonic()
                self.baseline.engine.run(self.feed)
                fitting = int(seconds / len(entrants) / max(time.monotonic() - start, 1e-9))
                rounds = max(fitting, MIN_ROUNDS) if fitting < _USUAL_ROUNDS else None
            return time_entrants(
                entrants, feeds, rounds=rounds, seconds_each=min(SECONDS_EACH, seconds / len(entrants))
            )

        def medians() -> Table:
            return [timing.round_medians for timing in measure()]

        if self._builder.target.timing_cache is None:
            return measure(), False
        table, cached = self._kept.recall("rounds", [each.engine for each in entrants], medians)
        return [Timing([], [[seconds] for seconds in row]) for row in table], cached

    def _score(self, new: Sequence[Proposal], earlier: Evaluation | None) -> Evaluation:
        """All candidates are scored on the same samples, or not at all."""
        data, seen, deadline = self.holdout.scoring, self.holdout.seen, self.deadline
        if self.interrupted:
            deadline = time.monotonic() + (_GRACE_S if new else 0)
        entrants, least = [self.baseline, *new], _FEWEST_SCORED if new else 1
        found = evaluate(entrants, data, self.scoring, skip=seen, deadline=deadline, least=least, memory=self._memory)
        self.cut_short |= found.samples + found.duplicates + found.skipped < len(data)
        if earlier is None:
            return found
        if found.samples != earlier.samples:
            raise OutOfTimeError
        return earlier.joined(found)

    def _part_way(self, share: float) -> float:
        now = time.monotonic()
        return now + (self.deadline - now) * share


def draft_name(draft: Draft) -> str:
    widened = draft.tweaks.widened
    wide = next((decision.precision for decision in widened.values()), "")
    return f"{draft.plan.precision}+{len(widened)}x{wide}" if widened else draft.plan.precision
