from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import required


@command(
    required("input", "DATA", f"The samples: {options.DATA_FORMS}."),
    required("output", "OUT.npz", "Where to write one array for each output, samples stacked.", short="-o"),
    options.BATCH,
    *options.TASK,
    *options.TARGET,
)
def run(engine: options.Engine, **given: Any) -> object:
    """Run an engine on data and save its outputs."""
    return halfstep.run(engine, **given)
