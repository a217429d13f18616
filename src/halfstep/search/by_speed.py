"""The strategy for a device that can be timed: the fastest candidate within the budget wins.

The order of trial is fixed by speed and by divergence on calibration data. Scores on held-out data can only veto: to
pick the best of many scores would be to pick the luckiest.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from halfstep.backends.overflow import overflow_ignored
from halfstep.build.repair.repairs import MeasuredPlan
from halfstep.build.repair.steering import Steering
from halfstep.deadline import OutOfTimeError, part_way, until
from halfstep.diagnose.diff.diagnosis import Diagnosis, diagnose
from halfstep.findings import Finding, about, counted
from halfstep.ir.feeds import shapes_of
from halfstep.ir.graph import TensorSpec
from halfstep.measure.figures import Profile, SpeedComparison
from halfstep.measure.gate import doubt_baseline
from halfstep.measure.speed.latency import compare_speed, compare_totals, find_instability, total_ms
from halfstep.quantize.formats.table import FORMATS, HALVES, INT4_FORMAT
from halfstep.quantize.planning.structure import Structure
from halfstep.results import OptimizeResult
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import describe_layers
from halfstep.search.holdout import overlap_finding
from halfstep.search.ladder import Ladder
from halfstep.search.search import MISSES, Candidate, ScoredCandidate, Search, veto
from halfstep.search.timing import SearchTimer
from halfstep.search.traffic import Requests

_NOT_FASTER = {"same": "is no faster", "slower": "is slower", "undecided": "is not measurably faster"}
_DIAGNOSIS = 1 / 3
"""The share of the time left that comparing layers may take."""
_FEWEST_WEIGHTS_FOR_INT4, _MOST_ROWS_FOR_INT4 = 1 << 22, 16

Speeds = Mapping[str, SpeedComparison]
"""By candidate."""


class Choice(NamedTuple):
    winner: ScoredCandidate | None
    """None if the baseline stays."""
    plans_scored: int
    reasons: dict[str, str]


def choose(candidates: Sequence[ScoredCandidate], speeds: Speeds, strict: bool) -> Choice:
    """The fastest that is measurably faster; if it misses the budget, the fastest of those that are safer."""
    winner, scored, reasons = None, 0, {}
    failed_risk = math.inf
    for candidate in sorted(candidates, key=lambda each: -speeds[each.name].speedup):
        if (verdict := speeds[candidate.name].verdict) != "faster":
            reason = _NOT_FASTER[verdict]
        elif winner:
            reason = f"is slower than {winner.name}"
        elif math.isfinite(failed_risk) and not candidate.risk < failed_risk:
            reason = "is no safer than a plan that failed"
        else:
            scored += 1
            if reason := veto(candidate.accuracy, strict):
                failed_risk = candidate.risk
            else:
                winner, reason = candidate, "is the fastest within the budget"
        reasons[candidate.name] = reason
    return Choice(winner, scored, reasons)


def _waits_for_weights(search: Search) -> bool:
    """Whether a call reads large matrices for few rows. Only then can INT4 beat INT8, and repay its long plan."""
    matrices = Structure(search.builder.graph).matrices.values()
    weights = sum(matrix.weights.size for matrix in set(matrices) if matrix.layers)
    products = sum(layer.macs for layer in describe_layers(search.baseline.engine, shapes_of(search.feed)))
    return weights >= _FEWEST_WEIGHTS_FOR_INT4 and products <= _MOST_ROWS_FOR_INT4 * weights


class BySpeed:
    def __init__(
        self, search: Search, fast_precisions: Sequence[str], requests: Requests | None, diagnose_always: bool
    ) -> None:
        """A plan that misses the budget is diagnosed in any case."""
        self._search, self._diagnose_always = search, diagnose_always
        formats = [
            each for each in FORMATS.values() if each.is_integer or (each.is_narrow and each.name in fast_precisions)
        ]
        if search.builder.options["scheme"] == "tensorrt":
            formats = [each for each in formats if each.tensorrt_type]
        if INT4_FORMAT in formats and not _waits_for_weights(search):
            formats.remove(INT4_FORMAT)
        formats.sort(key=lambda each: (each.dtype.itemsize, not each.is_integer))
        self.precisions: Sequence[str] = [each.name for each in formats]
        self._timer = SearchTimer(search, requests)

    def next_candidates(self) -> list[Candidate]:
        """First the top of every ladder. They are timed together with all the earlier ones."""
        search = self._search
        plans = list(self._promising_plans()) if search.rounds else [(each, each.top) for each in search.ladders]
        if candidates := [search.build(ladder, plan) for ladder, plan in plans]:
            with until(search.deadline):
                self._timer.time([*search.scored, *candidates])
        return candidates

    def result(self) -> OptimizeResult:
        search, speeds = self._search, self._speeds()
        timings, traffic, cached = self._timer.time(search.scored)
        winner, plans_scored, reasons = choose(search.scored, speeds, search.strict)
        lenient_winner = choose(search.scored, speeds, strict=False).winner
        unproven = None if lenient_winner is winner else lenient_winner
        engines = [search.baseline, *search.scored]
        profiles = self._timer.profile(engines)
        subject, diagnosis = self._diagnosis(winner)
        reasons[search.baseline.name] = self._baseline_reason(winner, unproven, speeds)
        candidates = [
            replace(
                search.figures(each, reasons[each.name], profiles[each.name][0].layers),
                median_ms=1000 * timing.median,
                total_ms=total_ms(timing) if traffic else None,
                bench=speeds.get(each.name),
            )
            for each, timing in zip(engines, timings, strict=True)
        ]
        causes = [each for each in diagnosis.findings if not (search.mismatches and each.code == "data-mismatch")]
        findings = [
            *(search.mismatches if search.scored else []),
            *about(subject or "", causes),
            *self._data_findings(),
            *search.early_stop(),
            *([] if winner or unproven else self._rejections(speeds, profiles)),
            *profiles[(winner or search.baseline).name][1],
            *find_instability(timings, search.baseline),
        ]
        return replace(
            search.result(winner, unproven, candidates, findings),
            plans_scored=plans_scored,
            rounds=len(timings[0].rounds),
            timings_cached=cached,
            replay=traffic,
            shapes=shapes_of(search.feed),
            diagnosed=subject,
            layers=diagnosis.layers,
            culprits=diagnosis.culprits,
        )

    def _speeds(self) -> Speeds:
        search = self._search
        (baseline, *timings), traffic, _ = self._timer.time(search.scored)
        compare = compare_totals if traffic else compare_speed
        return {
            each.name: compare((search.baseline.name, each.name), baseline, timing)
            for each, timing in zip(search.scored, timings, strict=True)
        }

    def _promising_plans(self) -> Iterator[tuple[Ladder, MeasuredPlan]]:
        """From each ladder, a plan that could beat the present winner."""
        search, speeds = self._search, self._speeds()
        strict, deadline = search.demands_proof, search.deadline
        winner = choose(search.scored, speeds, strict).winner
        to_beat = speeds[winner.name].speedup if winner else 1.0
        faster = [each for each in search.scored if speeds[each.name].verdict == "faster"]
        sound_tops = [each for each in faster if each.measured is each.ladder.top and not veto(each.accuracy, strict)]
        half = next((each for each in sound_tops if each.engine.precision in HALVES), search.baseline)
        for ladder in search.ladders:
            rungs = [each for each in search.scored if each.ladder is ladder]
            top, latest = rungs[0], rungs[-1]
            failed = speeds[latest.name].verdict == "faster" and speeds[latest.name].speedup > to_beat
            if failed and latest is top and (ruined := self._ruined_alone(top)):
                ladder.steer_by(
                    Steering(search.baseline, ladder.structure, search.holdout.calibration, ruined), deadline
                )
            if failed or FORMATS[top.engine.precision].is_integer:
                self._price_layers(top, (search.baseline if top.engine.precision in HALVES else half).engine)
                longest = speeds[top.name].speedup / to_beat
                plan = ladder.faster(min(longest, 1), deadline)
                if plan := plan or (ladder.safer(longest, deadline) if failed else None):
                    yield ladder, plan

    @overflow_ignored()
    def _price_layers(self, top: Candidate, wide: Engine) -> None:
        with until(self._search.deadline):
            top.ladder.price_layers(wide.precision, partial(self._timer.layer_costs, top, wide))

    def _ruined_alone(self, candidate: ScoredCandidate) -> tuple[TensorSpec, ...]:
        """The ruined outputs of a plan whose score is good enough, as only those then need mending."""
        accuracy, outputs = candidate.accuracy, candidate.ladder.structure.model.outputs
        if accuracy.metric == "divergence" or accuracy.difference < -(self._search.scoring.max_drop or 0):
            return ()
        return tuple(spec for spec in outputs if spec.name in accuracy.ruined and spec.dtype.kind not in "OSU")

    def _diagnosis(self, winner: ScoredCandidate | None) -> tuple[str | None, Diagnosis]:
        """Of the first plan that missed the budget, or else of the winner. After the choice, --data may be seen."""
        search = self._search
        if search.scored and not search.interrupted and search.seconds_left:
            subject = max(search.scored, key=lambda each: (each.accuracy.budget == "missed", each is winner))
            if self._diagnose_always or subject.accuracy.budget == "missed":
                engines, enough = (search.baseline.engine, subject.engine), part_way(search.deadline, _DIAGNOSIS)
                try:
                    with until(search.deadline):
                        found = diagnose(*engines, search.holdout.scoring, subject.accuracy, deadline=enough)
                    return subject.name, found
                except OutOfTimeError:
                    search.cut_short = True
                except KeyboardInterrupt:
                    search.interrupted = True
        return None, Diagnosis()

    def _baseline_reason(self, winner: ScoredCandidate | None, unproven: ScoredCandidate | None, speeds: Speeds) -> str:
        search = self._search
        if winner:
            return f"is slower than {winner.name}"
        if any(speed.verdict == "faster" for speed in speeds.values()):
            is_unsure = unproven or any(each.accuracy.unchecked for each in search.scored)
            return f"nothing faster is {'proven to be ' * bool(is_unsure)}within the budget"
        if speeds:
            return "nothing narrow is faster"
        if search.interrupted:
            return "the search was stopped before it had tried another"
        return "there was no time to try another" if search.cut_short else "no layer can be made narrower"

    def _data_findings(self) -> list[Finding]:
        holdout, evaluation = self._search.holdout, self._search.evaluation
        # One fault recurs in every plan of a ladder, so it is told of the first alone.
        found = dict.fromkeys(finding for each in self._search.rounds for finding in each.evaluation.findings)
        first_of_each = {each.code: each for each in reversed(found)}
        findings = [*holdout.findings, *reversed(first_of_each.values()), *doubt_baseline(evaluation)]
        if evaluation.skipped and not holdout.is_split:
            findings.append(
                overlap_finding(f"{counted(evaluation.skipped, 'sample')} of --data, also in --calib, went unscored.")
            )
        return findings

    def _rejections(self, speeds: Speeds, profiles: Mapping[str, tuple[Profile, list[Finding]]]) -> Iterator[Finding]:
        """Why the baseline stays. With a winner, the table of candidates says enough."""
        for top in (each for each in self._search.scored if each.name == each.measured.plan.precision):
            speed = speeds[top.name]
            if speed.verdict != "faster":
                message = f"{top.name} runs at {speed.speedup:.2f}x the speed of {speed.baseline}."
                advice = f"A lower precision pays only when each call has much arithmetic.{self._more_work()}"
                yield Finding("no-speedup", message, advice)
                yield from about(top.name, profiles[top.name][1])
            elif veto(top.accuracy, strict=False) == MISSES:
                message = (
                    f"{top.name} is {speed.speedup:.2f}x as fast, but loses more than --max-drop allows, "
                    "and the search found no mix with a higher precision that was both faster and accurate enough."
                )
                has_own_data = FORMATS[top.engine.precision].needs_calibration and not self._search.holdout.is_split
                advice = "Check that --calib is like the data in use. " * has_own_data
                yield Finding("budget-missed", message, f"{advice}Raise --max-drop if you can accept that loss.")

    def _more_work(self) -> str:
        """How these options and this model allow more arithmetic in a call, if they do."""
        batching = self._search.holdout.scoring.batching
        if batching.fixed:
            return f" The model's batch is fixed at {batching.fixed}, so export it with a larger or a dynamic one."
        if self._search.builder.options["shapes"]:
            return " Try larger --shapes."
        return " Try a larger --batch." * batching.has_axis
