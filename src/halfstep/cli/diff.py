from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import DATA_FORMS, PAIR, DiffOptions


def diff(
    engines: Annotated[list[str], PAIR],
    data: Annotated[str, Option("DATA", f"Samples to compare on: {DATA_FORMS}.")],
    **options: Unpack[DiffOptions],
) -> object:
    """Find where and why B departs from A, layer by layer.

    B may also be outputs saved on a device: an .npz, or trtexec's JSON or raw files.
    """
    if len(engines) != 2:
        raise halfstep.UsageError(f"diff compares two engines, and was given {len(engines)}. Give A and then B.")
    return halfstep.diff(engines[0], engines[1], data=data, **options)
