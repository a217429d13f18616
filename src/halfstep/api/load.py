from contextlib import nullcontext
from typing import Unpack

from halfstep.arguments.command import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import TargetOptions
from halfstep.ir.onnx.mapped import leaving_weights_in_files
from halfstep.runtime.engine import Engine


@command
def load(engine: EngineLike, **options: Unpack[TargetOptions]) -> Engine:
    """Make a saved engine, or a plain ONNX model, ready to run. Nothing is tuned."""
    with leaving_weights_in_files() if options["device"] in (None, "cpu") else nullcontext():
        (source,) = read_sources([engine], options)
    return source.open()
