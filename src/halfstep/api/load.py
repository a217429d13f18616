from contextlib import nullcontext
from dataclasses import replace
from typing import Unpack

from halfstep.arguments.checks import parse_state
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import LoadOptions
from halfstep.ir.onnx.mapped import leaving_weights_in_files
from halfstep.ir.state import with_state
from halfstep.runtime.engine import Engine, ready_to_serve
from halfstep.runtime.target import Target


@command
def load(engine: EngineLike, **options: Unpack[LoadOptions]) -> Engine:
    """Make a saved engine, or a plain ONNX model, ready to run. Nothing is tuned."""
    maps_weights = Target(options["device"] or "cpu").backend.maps_weights
    with leaving_weights_in_files() if maps_weights else nullcontext():
        (source,) = read_sources([engine], options)
    if patterns := parse_state(options["state"]):
        source = replace(source, file=replace(source.file, graph=with_state(source.file.graph, patterns)), ready=None)
    return ready_to_serve(source.open())
