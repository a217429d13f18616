from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.options import ENGINE, InspectOptions


def verify(engine: Annotated[str, ENGINE], **options: Unpack[InspectOptions]) -> object:
    """Check that an engine computes here what it should."""
    return halfstep.verify(engine, **options)
