from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option, required


@command(
    required("data", "DATA", f"Samples to score on: {options.DATA_FORMS}."),
    options.LABELS,
    option("max_drop", float | None, "X", "Exit with 1 if an engine loses more points; without labels, per cent."),
    options.STRICT,
    option("margin", float, "X", "Accuracy within this many points is the same.", 0.5),
    options.BATCH,
    options.REPORT,
    *options.TASK,
    *options.TARGET,
    options.SEED,
    options.RAY,
)
def eval(engines: options.Engines, **given: Any) -> object:
    """Score engines, and judge each against the first.

    Outputs saved on a device (an .npz, or trtexec's JSON or raw files) can stand in for an engine.
    """
    return halfstep.eval(*engines, **given)
