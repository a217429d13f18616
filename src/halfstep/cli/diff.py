from typing import Annotated, Any

import typer

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option, required

_Pair = Annotated[list[str], typer.Argument(metavar="A B", help="Engines or ONNX models. A is taken as right.")]


@command(
    required("data", "DATA", f"Samples to compare on: {options.DATA_FORMS}."),
    options.LABELS,
    option("calib", str | None, "DATA", "What B was calibrated on, to check that it is like --data."),
    option("samples", int | None, "N", "Samples to compare layers on. Default: up to 32, fewer for a large model."),
    options.BATCH,
    options.REPORT,
    option("device_a", str | None, "NAME", "The device for A alone."),
    option("device_b", str | None, "NAME", "The device for B alone."),
    *options.TASK,
    *options.TARGET,
    options.SEED,
)
def diff(engines: _Pair, **given: Any) -> object:
    """Find where and why B departs from A, layer by layer."""
    if len(engines) != 2:
        raise halfstep.UsageError(f"diff compares two engines, and was given {len(engines)}. Give A and then B.")
    return halfstep.diff(*engines, **given)
