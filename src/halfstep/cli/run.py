from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import DATA_FORMS, ENGINE, RunOptions

_OUTPUT = Option("OUT.npz|OUT.json", "Where to write the stacked outputs, or the decoded answers.", flags="-o --output")


def run(
    engine: Annotated[str, ENGINE],
    input: Annotated[str, Option("DATA", f"The samples: {DATA_FORMS}.")],
    output: Annotated[str, _OUTPUT],
    **options: Unpack[RunOptions],
) -> object:
    """Run an engine on data and save its outputs or its answers."""
    return halfstep.run(engine, input, output, **options)
