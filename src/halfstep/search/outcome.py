"""What `optimize` reports once its contest is over: every candidate's figures, and why those that lost did."""

from collections.abc import Iterator
from dataclasses import replace

from halfstep.arguments.task import shapes_of
from halfstep.deadline import OutOfTimeError, part_way, until
from halfstep.diagnose.diff.data_mismatch import compare_inputs
from halfstep.diagnose.diff.diagnosis import Diagnosis, diagnose
from halfstep.findings import Finding, about, counted, ranked
from halfstep.measure.figures import Profile
from halfstep.measure.gate import doubt_baseline
from halfstep.measure.speed.profile import time_layers
from halfstep.measure.speed.speedup import find_instability
from halfstep.results import Candidate, OptimizeResult
from halfstep.search.choice import MISSES, Contender, veto
from halfstep.search.holdout import overlap_finding
from halfstep.search.search import Contest, Proposal, Standings

_PROFILE_REPEATS = 5
_PROFILE_S = 2.0
_SHARE_FOR_INPUTS = 0.05

_Profiles = dict[str, tuple[Profile, list[Finding]]]


def hold_contest(contest: Contest, diagnose_always: bool) -> OptimizeResult:
    """A plan that misses the budget is diagnosed in any case."""
    holdout = contest.holdout
    enough = part_way(contest.deadline, _SHARE_FOR_INPUTS)
    mismatches = [] if holdout.is_split else compare_inputs(holdout.calibration, holdout.scoring, enough)
    standings = contest.run()
    choice, entrants = standings.choice, [contest.baseline, *standings.proposals]
    winner = next(each for each in entrants if each.name == (choice.winner or contest.baseline).name)
    repeats = contest.rounds_that_fit(len(entrants), min(contest.seconds_left / 2, _PROFILE_S), 1, _PROFILE_REPEATS)
    profiles = {each.name: time_layers(each.engine, contest.feed, repeats) for each in entrants}
    subject, diagnosis = _diagnosis(contest, standings, diagnose_always)
    causes = [each for each in diagnosis.findings if not (mismatches and each.code == "data-mismatch")]
    findings = [
        *(mismatches if standings.proposals else []),
        *about(subject or "", causes),
        *_data_findings(contest, standings),
        *_rejections(standings, profiles),
        *profiles[winner.name][1],
        *find_instability(standings.timings),
    ]
    unproven = standings.unproven
    return OptimizeResult(
        chosen=winner.name,
        budget=(choice.winner and choice.winner.accuracy.budget) or "met",
        candidates=_candidates(contest, standings, profiles),
        plans_scored=choice.plans_scored,
        max_drop=contest.scoring.max_drop or 0,
        samples=standings.evaluation.samples,
        calibration_samples=contest.calibration_samples,
        rounds=len(standings.timings[0].rounds),
        timings_cached=standings.timings_cached,
        shapes=shapes_of(contest.feed),
        device=winner.engine.device,
        threads=winner.engine.threads,
        diagnosed=subject,
        layers=diagnosis.layers,
        culprits=diagnosis.culprits,
        output=None,
        engine=winner.engine,
        unproven=unproven.name if unproven else None,
        samples_to_prove=unproven.accuracy.samples_to_prove if unproven else None,
        findings=ranked(findings),
    )


def _diagnosis(contest: Contest, standings: Standings, always: bool) -> tuple[str | None, Diagnosis]:
    """Of the first plan that missed the budget, or else of the winner. The choice is made, so --data may be seen."""

    def interest(each: tuple[Proposal, Contender]) -> tuple[bool, bool]:
        return each[1].accuracy.budget == "missed", each[1] is standings.choice.winner

    results = list(zip(standings.proposals, standings.contenders, strict=True))
    if results and not contest.interrupted and contest.seconds_left:
        proposal, contender = max(results, key=interest)
        if always or contender.accuracy.budget == "missed":
            engines, data = (contest.baseline.engine, proposal.engine), contest.holdout.scoring
            try:
                with until(contest.deadline):
                    enough = part_way(contest.deadline, 1 / 3)
                    return proposal.name, diagnose(*engines, data, contender.accuracy, deadline=enough)
            except OutOfTimeError:
                contest.cut_short = True
            except KeyboardInterrupt:
                contest.interrupted = True
    return None, Diagnosis()


def _candidates(contest: Contest, standings: Standings, profiles: _Profiles) -> tuple[Candidate, ...]:
    (first, *scores), (first_timing, *timings) = standings.evaluation.engines, standings.timings
    baseline = Candidate(
        name=first.name,
        precision=first.precision,
        calibrator=None,
        median_ms=1000 * first_timing.median,
        metrics=first.metrics,
        bench=None,
        eval=None,
        reason=_baseline_reason(contest, standings),
        layers=profiles[first.name][0].layers,
    )
    rivals = zip(standings.proposals, standings.contenders, scores, timings, strict=True)
    return baseline, *(
        replace(
            baseline,
            name=score.name,
            precision=score.precision,
            calibrator=proposal.draft.plan.calibrator,
            median_ms=1000 * timing.median,
            metrics=score.metrics,
            bench=contender.speed,
            eval=contender.accuracy,
            reason=standings.choice.reasons[score.name],
            repairs=proposal.draft.repairs,
            widened=tuple(proposal.draft.adjustments.widened),
            layers=profiles[score.name][0].layers,
        )
        for proposal, contender, score, timing in rivals
    )


def _baseline_reason(contest: Contest, standings: Standings) -> str:
    if standings.choice.winner:
        return f"is slower than {standings.choice.winner.name}"
    if any(each.speed.verdict == "faster" for each in standings.contenders):
        is_unsure = standings.unproven or any(each.accuracy.unchecked for each in standings.contenders)
        return f"nothing faster is {'proven to be ' * bool(is_unsure)}within the budget"
    if standings.contenders:
        return "nothing narrow is faster"
    was_stopped = contest.cut_short or contest.interrupted
    return "there was no time to try another" if was_stopped else "no layer can be made narrower"


def _data_findings(contest: Contest, standings: Standings) -> list[Finding]:
    holdout, evaluation = contest.holdout, standings.evaluation
    # One fault recurs in every plan of a ladder, so it is told of the first alone.
    first_of_each = {each.code: each for each in reversed(evaluation.findings)}
    findings = [*holdout.findings, *reversed(first_of_each.values()), *doubt_baseline(evaluation)]
    if evaluation.skipped and not holdout.is_split:
        findings.append(
            overlap_finding(f"{counted(evaluation.skipped, 'sample')} of --data, also in --calib, went unscored.")
        )
    seen = (
        f"Calibration saw {contest.calibration_samples:,} of {holdout.offered:,} samples "
        f"and scoring {evaluation.visited:,} of {len(holdout.scoring):,}, and plans may have gone untried."
    )
    if contest.interrupted:
        findings.append(Finding("interrupted", f"This is the best so far. {seen}", "Run it again to the end."))
    elif contest.cut_short or evaluation.visited < len(holdout.scoring):
        findings.append(Finding("time-limit", f"Time ran out. {seen}", "Raise --time-limit."))
    return findings


def _rejections(standings: Standings, profiles: _Profiles) -> Iterator[Finding]:
    """Only if the baseline stays: otherwise the table of candidates says enough."""
    for proposal, each in zip(standings.proposals, standings.contenders, strict=True):
        if standings.choice.winner or standings.unproven or proposal.draft.adjustments.widened:
            continue
        if each.speed.verdict != "faster":
            message = f"{each.name} runs at {each.speed.speedup:.2f}x the speed of {each.speed.baseline}."
            advice = "Narrow formats pay when there is much arithmetic in each call. Try a larger --batch."
            yield Finding("no-speedup", message, advice)
            yield from about(each.name, profiles[each.name][1])
        elif each.accuracy.budget == "missed" and veto(each.accuracy, strict=False) == MISSES:
            message = (
                f"{each.name} is {each.speed.speedup:.2f}x as fast, but loses more than --max-drop allows, "
                "and no plan with some layers widened was both faster and within the budget."
            )
            yield Finding("budget-missed", message, "Calibrate on data like that in use, or raise --max-drop.")
