"""The heart of `optimize`: propose engines, time and score them, choose one, and say why."""

import time
from collections.abc import Sequence

from halfstep.api.builder import Builder
from halfstep.api.proposals import Proposal, Proposals, part_way_to, propose
from halfstep.api.samples import shapes_of
from halfstep.findings import Finding
from halfstep.measure.benchmark import SECONDS_EACH, time_entrants
from halfstep.measure.choice import Choice, Contender, choose
from halfstep.measure.entrants import Entrant
from halfstep.measure.evaluation import Evaluation, Scoring, evaluate, has_metric
from halfstep.measure.holdout import Holdout, overlap_finding
from halfstep.measure.profile import time_layers
from halfstep.measure.speed import compare_speed, find_instability
from halfstep.model.graph import Feed
from halfstep.precision.narrow_models import own_precision
from halfstep.report.ranking import about, ranked
from halfstep.report.results import Candidate, OptimizeResult
from halfstep.report.sentences import counted
from halfstep.timer import Timing

_PROFILE_REPEATS = 5


def run_contest(
    builder: Builder, holdout: Holdout, feed: Feed, scoring: Scoring, strict: bool, deadline: float
) -> OptimizeResult:
    is_narrow = any(own_precision(builder.graph, node) for node in builder.graph.nodes)
    baseline = Entrant("original" if is_narrow else "fp32", builder.build(None))
    by_metric = has_metric(baseline, holdout.scoring, scoring.task)
    proposals = propose(builder, baseline, holdout.calibration, by_metric, part_way_to(deadline, 0.6))
    entrants = [baseline, *proposals.engines]
    seconds_each = min(SECONDS_EACH, max(deadline - time.monotonic(), 0) / 4 / len(entrants))
    timings = time_entrants(entrants, [feed] * len(entrants), seconds_each=seconds_each)
    evaluation = evaluate(entrants, holdout.scoring, scoring, skip=holdout.seen, deadline=deadline)
    contenders = [
        Contender(each.name, each.risk, compare_speed((baseline.name, each.name), timings[0], timing), accuracy)
        for each, timing, accuracy in zip(proposals.engines, timings[1:], evaluation.comparisons, strict=True)
    ]
    choice = choose(contenders, strict)
    winner = next(each for each in entrants if each.name == (choice.winner or baseline).name)
    findings = [
        *_data_findings(holdout, proposals, evaluation),
        *_rejections(proposals.engines, contenders, choice, feed),
        *time_layers(winner.engine, feed, _PROFILE_REPEATS)[1],
        *find_instability(timings),
    ]
    return OptimizeResult(
        chosen=winner.name,
        budget=(choice.winner and choice.winner.accuracy.budget) or "met",
        candidates=_candidates(proposals, contenders, choice, timings, evaluation),
        plans_scored=choice.plans_scored,
        max_drop=scoring.max_drop or 0,
        samples=evaluation.samples,
        calibration_samples=proposals.calibration_samples,
        rounds=len(timings[0].rounds),
        shapes=shapes_of(feed),
        device=winner.engine.device,
        threads=winner.engine.threads,
        output=None,
        engine=winner.engine,
        findings=ranked(findings),
    )


def _candidates(
    proposals: Proposals, contenders: Sequence[Contender], choice: Choice, timings: Sequence[Timing], scores: Evaluation
) -> tuple[Candidate, ...]:
    if choice.winner:
        reason = f"is slower than {choice.winner.name}"
    elif contenders:
        any_faster = any(each.speed.verdict == "faster" for each in contenders)
        reason = "nothing faster is within the budget" if any_faster else "nothing narrow is faster"
    else:
        reason = "there was no time to try another" if proposals.cut_short else "no layer can be made narrower"
    calibrators = [None, *(each.calibrator for each in proposals.engines)]
    return tuple(
        Candidate(
            name=score.name,
            precision=score.precision,
            calibrator=calibrator,
            median_ms=1000 * timing.median,
            metrics=score.metrics,
            bench=contender.speed if contender else None,
            eval=contender.accuracy if contender else None,
            reason=choice.reasons.get(score.name, reason),
        )
        for score, calibrator, timing, contender in zip(
            scores.engines, calibrators, timings, [None, *contenders], strict=True
        )
    )


def _data_findings(holdout: Holdout, proposals: Proposals, evaluation: Evaluation) -> list[Finding]:
    findings = [*holdout.findings, *evaluation.findings]
    if evaluation.skipped and not holdout.is_split:
        findings.append(
            overlap_finding(f"{counted(evaluation.skipped, 'sample')} of --data, also in --calib, went unscored.")
        )
    visited = evaluation.samples + evaluation.duplicates + evaluation.skipped
    if proposals.cut_short or visited < len(holdout.scoring):
        message = (
            f"Time ran out. Calibration saw {proposals.calibration_samples:,} of {len(holdout.calibration):,} samples "
            f"and scoring {visited:,} of {len(holdout.scoring):,}, and plans may have gone untried."
        )
        findings.append(Finding("time-limit", message, "Raise --time-limit."))
    return findings


def _rejections(
    proposals: Sequence[Proposal], contenders: Sequence[Contender], choice: Choice, feed: Feed
) -> list[Finding]:
    """Why the narrow engines that lost did so, where the user can do something about it."""
    findings = []
    for proposal, contender in zip(proposals, contenders, strict=True):
        if contender.speed.verdict == "faster" and contender.accuracy.budget == "missed":
            message = (
                f"{proposal.name} is {contender.speed.speedup:.2f}x as fast, but loses more than --max-drop allows."
            )
            advice = (
                "Calibrate on data like that in use, or keep fragile layers wide with --layer-precision 'PATTERN=fp32'."
            )
            findings.append(Finding("budget-missed", message, advice))
        elif contender.speed.verdict != "faster" and not choice.winner:
            message = f"{proposal.name} runs at {contender.speed.speedup:.2f}x the speed of {contender.speed.baseline}."
            advice = "Narrow formats pay when there is much arithmetic in each call. Try a larger --batch."
            findings.append(Finding("no-speedup", message, advice))
            findings += about(proposal.name, time_layers(proposal.engine, feed, _PROFILE_REPEATS)[1])
    return findings
