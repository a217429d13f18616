"""`build` with INT8 ranges from a file or from Python."""

from collections.abc import Mapping
from typing import Any

from halfstep import progress
from halfstep.arguments.checks import FilePath
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.build.pipeline import Builder
from halfstep.errors import UsageError
from halfstep.quantize.calibration.statistics import Statistics
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import attach_evidence
from halfstep.tensorrt.ranges.files import Ranges, given_ranges, read_ranges
from halfstep.tensorrt.ranges.plans import plan_with_ranges


def gather_ranges(
    cache: FilePath | None, ranges: Mapping[str, Any] | None, clashes: Mapping[str, object], has_int8: bool
) -> Ranges | None:
    """`ranges` come before the cache's. `clashes` are the other options, and whether each is at odds with them."""
    if cache is None and ranges is None:
        return None
    option = "`ranges`" if cache is None else "--calib-cache"
    if clash := next((name for name, given in clashes.items() if given), None):
        raise UsageError(f"{option} gives symmetric per-tensor scales, which {clash} would replace. Give one of them.")
    if not has_int8:
        raise UsageError(f"{option} holds INT8 ranges, and nothing is INT8. Add --precision int8.")
    if cache is None:
        return given_ranges(ranges or {})
    return read_ranges(cache) if ranges is None else read_ranges(cache).overridden(given_ranges(ranges))


def build_with_ranges(builder: Builder, precision: str, ranges: Ranges, statistics: Statistics | None) -> Engine:
    settings, otherwise = builder.settings, "fp16" if builder.target.device == DLA else "fp32"
    with progress.step(f"Planning {precision}"):
        planned = plan_with_ranges(
            builder.graph,
            ranges,
            precision,
            settings.overrides,
            otherwise=otherwise,
            statistics=statistics,
            calibrator=settings.calibrator,
        )
    engine = builder.build(planned.plan)
    attach_evidence(engine, planned.evidence)
    return engine
