"""All of `optimize` between its arguments and its files: hold data out, pick the strategy, and search."""

from dataclasses import replace

from halfstep import progress
from halfstep.arguments.options import OptimizeOptions
from halfstep.build.pipeline import Builder
from halfstep.data.dataset import Dataset
from halfstep.deadline import part_way
from halfstep.findings import Finding
from halfstep.ir.feeds import shapes_of
from halfstep.measure.accuracy.evaluation import Scoring
from halfstep.ops.shapes import default_shapes
from halfstep.results import OptimizeResult
from halfstep.runtime.synthetic_inputs import synthetic_feed
from halfstep.search.by_objective import ByObjective
from halfstep.search.by_speed import BySpeed
from halfstep.search.holdout import hold_out
from halfstep.search.search import Search
from halfstep.search.traffic import varied_requests

_SHARE_FOR_READING = 0.05


def find_engine(
    builder: Builder,
    data: Dataset,
    calibration: Dataset | None,
    options: OptimizeOptions,
    deadline: float,
    notice: Finding | None,
) -> OptimizeResult:
    """The best engine within the budget, with the figures of every candidate.

    `notice` is shown before the search, once the data and the task are known to fit, so that an error stands alone.
    """
    builder, target, seed = builder.fed_by(data), builder.target, options["seed"]
    holdout = hold_out(data, calibration, seed, part_way(deadline, _SHARE_FOR_READING))
    backend, requests = target.open_backend(), None
    if not (builder.shapes or backend.objective):
        requests = varied_requests(builder.graph, data, options["batch"], part_way(deadline, _SHARE_FOR_READING))
    feed = holdout.calibration.first_feed(options["batch"])
    if any(feed[name].shape != shape for name, shape in builder.shapes.items()):
        feed = synthetic_feed(builder.graph, default_shapes(builder.graph, builder.shapes), seed)
    builder = builder.tuned_for(shapes_of(feed))
    scoring = Scoring(builder.task, options["batch"], options["margin"], options["max_drop"], seed)
    search = Search(replace(builder, target=target.lenient), holdout, feed, scoring, options["strict"], deadline)
    if notice:
        progress.note(f"{notice.message} {notice.advice}")
    if backend.objective:
        result = search.run(ByObjective(search, backend.objective, target))
    else:
        has_report = options["report"] is not None
        result = search.run(BySpeed(search, backend.fast_precisions, requests, diagnose_always=has_report))
    return replace(result, engine=builder.finish(result.engine))
