from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option, required


@command(
    required("output", "ENGINE", "Where to save the engine.", short="-o"),
    option("precision", str, "NAME", "fp32, tf32, fp16, bf16, fp8 or int8.", "fp32"),
    option(
        "calib",
        str | None,
        "DATA",
        f"Samples to calibrate a narrow engine on, and to check it against FP32: {options.DATA_FORMS}.",
    ),
    option("calib_cache", str | None, "FILE", "INT8 ranges from a TensorRT cache, or from another tool's table."),
    option("plan", str | None, "FILE", "Build by a saved plan, or by another engine's. It needs no data."),
    options.flag("no_check", "Do not check the engine against FP32 on --calib, nor repair what is ruined."),
    options.SAVE_PLAN,
    *options.QUANTISATION,
    options.SHAPES,
    *options.SHAPE_RANGE,
    *options.TASK,
    options.RAW_INPUT,
    *options.TARGET,
    options.SEED,
    options.RAY,
)
def build(model: options.Model, **given: Any) -> object:
    """Compile a model into an engine of one precision."""
    from halfstep.api.inspect import describe_build

    return describe_build(halfstep.build(model, **given), given["output"])
