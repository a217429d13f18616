import math
import os
import time
from dataclasses import replace
from typing import Any, Unpack

from halfstep.arguments.checks import FilePath, check_amount, check_count, writes
from halfstep.arguments.data import open_data
from halfstep.arguments.options import LayerPrecision, Options, Shapes, make_target
from halfstep.arguments.ray import on_ray
from halfstep.arguments.task import Data, first_feed, shapes_of
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.build.default_inputs import fed_by, with_defaults_restored
from halfstep.build.pipeline import Builder, Settings
from halfstep.build.plan_files import write_plan
from halfstep.deadline import part_way
from halfstep.measure.accuracy.evaluation import Scoring
from halfstep.measure.verdicts import ACCURACY_MARGIN
from halfstep.ops.shapes import default_shapes
from halfstep.report.html import write_report
from halfstep.report.json import plain
from halfstep.report.sentences import evidence_summary
from halfstep.results import OptimizeResult
from halfstep.runtime.introspect import attach_evidence
from halfstep.runtime.synthetic_inputs import synthetic_feed
from halfstep.search.dla import DlaContest
from halfstep.search.holdout import hold_out
from halfstep.search.outcome import hold_contest
from halfstep.search.search import Contest
from halfstep.tasks.raw_input import finish_engine

_SHARE_FOR_READING = 0.05


@writes("output", "save_plan", "report")
@on_ray
def optimize(
    model: Any,
    data: Data,
    *,
    labels: Any = None,
    calib: Data = None,
    output: FilePath | None = None,
    save_plan: FilePath | None = None,
    report: FilePath | None = None,
    max_drop: float = 1.0,
    strict: bool = True,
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
    raw_input: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    ray: str | None = None,
    **options: Unpack[Options],
) -> OptimizeResult:
    """Find the fastest engine that loses at most `max_drop` on `data`. The result holds it as `engine`."""
    check_amount("--max-drop", max_drop)
    check_amount("--margin", margin)
    check_amount("--time-limit", time_limit, zero=False)
    check_count("--batch", batch)
    check_count("--seed", seed, 0)
    start = time.monotonic()
    settings = Settings.parse(shapes, min_shapes, max_shapes, calibrator, scheme, layer_precision)
    builder = Builder.read(
        model, example_inputs, make_target(device, threads, options), settings, task, options, seed, raw_input
    )
    saving_s = 0 if output is None else time.monotonic() - start  # About as long as reading took.
    deadline = start + (time_limit or math.inf) - saving_s
    dataset = open_data(data, builder.graph, labels=labels, task=builder.task)
    calibration = None if calib is None else open_data(calib, builder.graph, task=builder.task)
    original, builder = builder, fed_by(builder, dataset)
    holdout = hold_out(dataset, calibration, seed, part_way(deadline, _SHARE_FOR_READING))
    feed = first_feed(holdout.calibration, batch)
    if any(feed[name].shape != shape for name, shape in settings.shapes.items()):
        feed = synthetic_feed(builder.graph, default_shapes(builder.graph, settings.shapes), seed)
    scoring = Scoring(builder.task, batch, margin, max_drop, seed)
    builder = builder.tuned_for(shapes_of(feed))
    result: OptimizeResult
    if builder.target.device == DLA:
        result = DlaContest(builder, holdout, scoring, strict, deadline).run()
    else:
        contest = Contest(builder, holdout, feed, scoring, strict, deadline)
        result = hold_contest(contest, diagnose_always=report is not None)
    engine = with_defaults_restored(result.engine, original)
    result = replace(result, engine=finish_engine(engine, builder.task, builder.target))
    attach_evidence(result.engine, _evidence(result))
    if output is not None:
        result.engine.save(output)
        result = replace(result, output=os.fspath(output))
    write_plan(result.engine, save_plan)
    write_report(result, report)
    return result


def _evidence(result: OptimizeResult) -> dict[str, Any]:
    """Without the long tables, and without the names of the user's samples and files."""
    candidates = tuple(
        replace(each, layers=(), eval=each.eval and replace(each.eval, changed=())) for each in result.candidates
    )
    brief = replace(result, candidates=candidates, diagnosed=None, layers=(), culprits=(), output=None)
    return {"summary": evidence_summary(result)} | plain(brief)
