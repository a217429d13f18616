import time
from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option, required


@command(
    required("data", "DATA", f"Samples to score on: {options.DATA_FORMS}."),
    options.LABELS,
    option("calib", str | None, "DATA", "Samples to calibrate on. Default: a part of --data, set aside."),
    option("output", str | None, "ENGINE", "Where to save the chosen engine.", short="-o"),
    options.SAVE_PLAN,
    options.REPORT,
    option("max_drop", float, "X", "Points of accuracy to spend; without labels, per cent of output error.", 1.0),
    options.STRICT,
    option("margin", float, "X", "Accuracy within this many points is the same.", 0.5),
    option("time_limit", float | None, "SECONDS", "Try fewer plans and samples, so as to end in about this time."),
    options.BATCH,
    options.SHAPES,
    *options.SHAPE_RANGE,
    *options.QUANTISATION,
    *options.TASK,
    options.RAW_INPUT,
    *options.TARGET,
    options.SEED,
    options.RAY,
)
def optimize(model: options.Model, **given: Any) -> object:
    """Find the fastest engine that is still right."""
    start = time.monotonic()
    function = halfstep.optimize  # Loading its libraries counts towards the limit.
    if (limit := given["time_limit"]) and limit > 0:
        given["time_limit"] = max(limit - (time.monotonic() - start), limit / 100)
    return function(model, **given)
