from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.options import ENGINES, BenchOptions


def bench(engines: Annotated[list[str], ENGINES], **options: Unpack[BenchOptions]) -> object:
    """Time engines, and judge each against the first."""
    return halfstep.bench(*engines, **options)
