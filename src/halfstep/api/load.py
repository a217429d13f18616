from contextlib import nullcontext
from typing import Unpack

from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import TargetOptions
from halfstep.ir.onnx.mapped import leaving_weights_in_files
from halfstep.runtime.engine import Engine, ready_to_serve
from halfstep.runtime.target import Target


@command
def load(engine: EngineLike, **options: Unpack[TargetOptions]) -> Engine:
    """Make a saved engine, or a plain ONNX model, ready to run. Nothing is tuned."""
    maps_weights = Target(options["device"] or "cpu").backend.maps_weights
    with leaving_weights_in_files() if maps_weights else nullcontext():
        (source,) = read_sources([engine], options)
    return ready_to_serve(source.open())
