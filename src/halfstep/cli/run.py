from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import DATA_FORMS, ENGINE, RunOptions

_OUTPUT = Option("OUT.npz", "Where to write one array for each output, samples stacked.", flags="-o --output")


def run(
    engine: Annotated[str, ENGINE],
    input: Annotated[str, Option("DATA", f"The samples: {DATA_FORMS}.")],
    output: Annotated[str, _OUTPUT],
    **options: Unpack[RunOptions],
) -> object:
    """Run an engine on data and save its outputs."""
    return halfstep.run(engine, input, output, **options)
