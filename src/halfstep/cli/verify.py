from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command


@command(options.SHAPES, *options.TARGET, options.SEED)
def verify(engine: options.Engine, **given: Any) -> object:
    """Check that an engine computes here what it should."""
    return halfstep.verify(engine, **given)
