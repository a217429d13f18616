import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from halfstep import progress
from halfstep.api.builder import Builder, Settings
from halfstep.api.checks import FilePath, check_amount, check_count, check_output
from halfstep.api.options import LayerPrecision, Options, Shapes, make_target
from halfstep.api.proposals import Proposal, Proposals, part_way_to, propose
from halfstep.api.samples import Data, find_task, first_feed, shapes_of
from halfstep.data.open import open_data
from halfstep.engine.introspect import attach_evidence
from halfstep.findings import Finding
from halfstep.measure.benchmark import SECONDS_EACH, time_entrants
from halfstep.measure.choice import Choice, Contender, choose
from halfstep.measure.entrants import Entrant
from halfstep.measure.evaluation import Evaluation, Scoring, evaluate, has_metric
from halfstep.measure.holdout import Holdout, hold_out, overlap_finding
from halfstep.measure.profile import time_layers
from halfstep.measure.speed import compare_speed, find_instability
from halfstep.measure.synthetic import synthetic_feed
from halfstep.measure.verdicts import ACCURACY_MARGIN
from halfstep.model.graph import Feed
from halfstep.model.load import load_model
from halfstep.model.shapes import default_shapes
from halfstep.precision.narrow_models import own_precision
from halfstep.report.json import plain
from halfstep.report.ranking import about, ranked
from halfstep.report.results import Candidate, OptimizeResult
from halfstep.report.sentences import counted, optimize_verdict, target_text
from halfstep.timer import Timing

_PROFILE_REPEATS = 5


def optimize(
    model: Any,
    data: Data,
    *,
    labels: Any = None,
    calib: Data = None,
    output: FilePath | None = None,
    max_drop: float = 1.0,
    strict: bool = False,
    margin: float = ACCURACY_MARGIN,
    time_limit: float | None = None,
    batch: int | None = None,
    calibrator: str | None = None,
    scheme: str | None = None,
    layer_precision: LayerPrecision | None = None,
    shapes: Shapes | None = None,
    min_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    example_inputs: Any = None,
    task: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> OptimizeResult:
    """Find the fastest engine that loses at most `max_drop` on `data`. The result holds it as `engine`."""
    check_output(output, model, data, labels, calib, options.get("timing_cache"))
    check_amount("--max-drop", max_drop)
    check_amount("--margin", margin)
    check_amount("--time-limit", time_limit, zero=False)
    check_count("--batch", batch)
    check_count("--seed", seed, 0)
    deadline = time.monotonic() + (time_limit or math.inf)
    settings = Settings.parse(shapes, min_shapes, max_shapes, calibrator, scheme, layer_precision)
    target, found_task = make_target(device, threads, options), find_task(task, options)
    with progress.step("Reading the model"):
        builder = Builder(load_model(model, example_inputs), target, settings, found_task, seed).check()
    dataset = open_data(data, builder.inputs, labels=labels, task=found_task)
    calibration = None if calib is None else open_data(calib, builder.inputs, task=found_task)
    holdout = hold_out(dataset, calibration, seed)
    feed = first_feed(holdout.calibration, batch)
    if any(feed[name].shape != shape for name, shape in settings.shapes.items()):
        feed = synthetic_feed(builder.graph, default_shapes(builder.graph, settings.shapes), seed)
    scoring = Scoring(found_task, batch, margin, max_drop, seed)
    result = _contest(builder.tuned_for(shapes_of(feed)), holdout, feed, scoring, strict, deadline)
    summary = f"{optimize_verdict(result)} Measured on {counted(result.samples, 'sample')}, on "
    attach_evidence(
        result.engine, {"summary": f"{summary}{target_text(result.device, result.threads)}."} | plain(result)
    )
    if output is None:
        return result
    result.engine.save(output)
    return replace(result, output=os.fspath(output))


def _contest(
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
