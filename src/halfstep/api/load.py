from contextlib import nullcontext
from typing import Unpack

from halfstep.api.options import TargetOptions
from halfstep.api.sources import EngineLike, read_sources
from halfstep.engine.engine import Engine
from halfstep.model.mapped import leaving_weights_in_files


def load(
    engine: EngineLike, *, device: str | None = None, threads: int | None = None, **options: Unpack[TargetOptions]
) -> Engine:
    """Make a saved engine, or a plain ONNX model, ready to run. Nothing is tuned."""
    with leaving_weights_in_files() if device in (None, "cpu") else nullcontext():
        (source,) = read_sources([engine], device, threads, options, TargetOptions)
    return source.open()
