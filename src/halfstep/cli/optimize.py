from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import DATA_FORMS, MODEL, OptimizeOptions


def optimize(
    model: Annotated[str, MODEL],
    data: Annotated[str, Option("DATA", f"Samples to score on: {DATA_FORMS}.")],
    **options: Unpack[OptimizeOptions],
) -> object:
    """Find the fastest engine that is still right."""
    return halfstep.optimize(model, data, **options)
