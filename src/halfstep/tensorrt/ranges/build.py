"""`build` with INT8 ranges from a file or from Python."""

from halfstep import progress
from halfstep.arguments.options import BuildOptions
from halfstep.arguments.text_forms import parse_layer_precision
from halfstep.build.pipeline import Builder
from halfstep.data.dataset import Dataset
from halfstep.errors import UsageError
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import attach_evidence
from halfstep.tensorrt.ranges.files import Ranges, given_ranges, read_ranges
from halfstep.tensorrt.ranges.plans import plan_with_ranges


def gather_ranges(options: BuildOptions) -> Ranges | None:
    """`ranges` come before the cache's."""
    cache, ranges = options["calib_cache"], options["ranges"]
    if cache is None and ranges is None:
        return None
    option = "`ranges`" if cache is None else "--calib-cache"
    clashes = {
        "--plan": options["plan"] is not None,
        "--calib": cache and options["calib"] is not None,
        "--scheme": options["scheme"] == "halfstep",
    }
    if clash := next((name for name, given in clashes.items() if given), None):
        raise UsageError(f"{option} gives symmetric per-tensor scales, which {clash} would replace. Give one of them.")
    if "int8" not in (options["precision"], *parse_layer_precision(options["layer_precision"]).values()):
        raise UsageError(f"{option} holds INT8 ranges, and nothing is INT8. Add --precision int8.")
    if cache is None:
        return given_ranges(ranges or {})
    return read_ranges(cache) if ranges is None else read_ranges(cache).overridden(given_ranges(ranges))


def build_with_ranges(builder: Builder, precision: str, ranges: Ranges, dataset: Dataset | None) -> Engine:
    statistics = None if dataset is None else builder.calibrate(dataset)
    with progress.step(f"Planning {precision}"):
        planned = plan_with_ranges(
            builder.graph,
            ranges,
            precision,
            builder.overrides,
            otherwise=builder.target.backend.widest,
            statistics=statistics,
            calibrator=builder.options["calibrator"],
        )
    engine = builder.build(planned.plan)
    attach_evidence(engine, planned.evidence)
    return engine
