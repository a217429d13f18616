from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command


@command(options.SHAPES, *options.TARGET, options.SEED)
def inspect(engine: options.Engine, **given: Any) -> object:
    """Show an engine's layers, fallbacks and evidence."""
    return halfstep.inspect(engine, **given)
