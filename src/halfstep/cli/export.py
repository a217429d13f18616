from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import ENGINE, ExportOptions


def export(
    engine: Annotated[str, ENGINE],
    output: Annotated[str, Option("MODEL.onnx", "Where to write the model.", flags="-o --output")],
    **options: Unpack[ExportOptions],
) -> object:
    """Write a --scheme tensorrt engine for TensorRT."""
    return halfstep.export(engine, output, **options)
