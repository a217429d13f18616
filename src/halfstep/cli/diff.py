from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option, required


@command(
    required("data", "DATA", f"Samples to compare on: {options.DATA_FORMS}."),
    options.LABELS,
    option("calib", str | None, "DATA", "What B was calibrated on, to check that it is like --data."),
    option("samples", int | None, "N", "Samples to compare layers on. Default: up to 32, fewer for a large model."),
    options.BATCH,
    options.REPORT,
    *options.SIDES,
    option("fp32_model", str | None, "MODEL", "Across devices: the float model, to hold both sides against."),
    *options.TASK,
    *options.TARGET,
    options.SEED,
    options.RAY,
)
def diff(engines: options.Pair, **given: Any) -> object:
    """Find where and why B departs from A, layer by layer.

    B may also be outputs saved on a device: an .npz, or trtexec's JSON or raw files.
    """
    if len(engines) != 2:
        raise halfstep.UsageError(f"diff compares two engines, and was given {len(engines)}. Give A and then B.")
    return halfstep.diff(*engines, **given)
