from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import DATA_FORMS, ENGINES, EvalOptions


def eval(
    engines: Annotated[list[str], ENGINES],
    data: Annotated[str, Option("DATA", f"Samples to score on: {DATA_FORMS}.")],
    **options: Unpack[EvalOptions],
) -> object:
    """Score engines, and judge each against the first.

    Outputs saved on a device (an .npz, or trtexec's JSON or raw files) can stand in for an engine.
    """
    return halfstep.eval(*engines, data=data, **options)
