from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import ENGINE, ExportOptions


def export(
    engine: Annotated[str, ENGINE],
    output: Annotated[str, Option("PATH", "Where to write the model, or the folder.", flags="-o --output")],
    **options: Unpack[ExportOptions],
) -> object:
    """Write an engine for TensorRT, or as a folder to deploy."""
    return halfstep.export(engine, output, **options)
