import time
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
    start = time.monotonic()
    function = halfstep.optimize  # Loading its libraries counts towards the limit.
    if (limit := options["time_limit"]) and limit > 0:
        options["time_limit"] = max(limit - (time.monotonic() - start), limit / 100)
    return function(model, data, **options)
