from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option, required


@command(
    required("output", "MODEL.onnx", "Where to write the model.", short="-o"),
    option("format", str | None, "qdq|cache", "A Q/DQ model (the default), or a float model and a calibration cache."),
    option("calib_cache", str | None, "FILE", "Where to write the cache. Default: beside the model."),
)
def export(engine: options.Engine, **given: Any) -> object:
    """Write a --scheme tensorrt engine for TensorRT."""
    return halfstep.export(engine, **given)
