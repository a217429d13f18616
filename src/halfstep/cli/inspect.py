from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.options import ENGINE, InspectOptions


def inspect(engine: Annotated[str, ENGINE], **options: Unpack[InspectOptions]) -> object:
    """Show an engine's layers, fallbacks and evidence."""
    return halfstep.inspect(engine, **options)
