import math
import os
import time
from dataclasses import replace
from typing import Unpack

from halfstep.arguments.data import open_calibration, open_data
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import ModelLike
from halfstep.arguments.options import OptimizeOptions
from halfstep.build.pipeline import Builder
from halfstep.build.plan_files import write_plan
from halfstep.data.feeds import Data
from halfstep.export.tensorrt.forecast import obstacle_after_search, obstacle_before_search
from halfstep.findings import ranked
from halfstep.report.description import stored_evidence
from halfstep.report.html import write_report
from halfstep.results import OptimizeResult
from halfstep.runtime.introspect import attach_evidence, file_of
from halfstep.search.optimize import find_engine


@command
def optimize(model: ModelLike, data: Data, **options: Unpack[OptimizeOptions]) -> OptimizeResult:
    """Find the fastest engine that loses at most `max_drop` on `data`. The result holds it as `engine`."""
    start = time.monotonic()
    calib, output = options["calib"], options["output"]
    builder = Builder.read(model, options)
    saving_s = 0 if output is None else time.monotonic() - start  # About as long as reading took.
    deadline = start + (options["time_limit"] or math.inf) - saving_s
    dataset = open_data(data, builder.graph, labels=options["labels"], task=builder.task)
    calibration = None if calib is None else open_calibration(calib, builder.graph, builder.task, options["seed"])
    foreseen = obstacle_before_search(builder.file, builder.options["scheme"], builder.overrides)
    result = find_engine(builder, dataset, calibration, options, deadline, foreseen)
    if obstacle := obstacle_after_search(file_of(result.engine), foreseen):
        result = replace(result, findings=ranked([*result.findings, obstacle]))
    attach_evidence(result.engine, stored_evidence(result))
    if output is not None:
        result.engine.save(output)
        result = replace(result, output=os.fspath(output))
    write_plan(result.engine, options["save_plan"])
    write_report(result, options["report"])
    return result
