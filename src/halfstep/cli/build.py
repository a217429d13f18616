from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import MODEL, BuildOptions


def build(
    model: Annotated[str, MODEL],
    output: Annotated[str, Option("ENGINE", "Where to save the engine.", flags="-o --output")],
    **options: Unpack[BuildOptions],
) -> object:
    """Compile a model into an engine of one precision."""
    from halfstep.report.description import describe_build

    return describe_build(halfstep.build(model, output, **options), output)
