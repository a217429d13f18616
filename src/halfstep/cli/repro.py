from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import flag, option


@command(
    option("output", str | None, "FOLDER", "Where to write it. Default: repro, or repro-2 if that exists.", short="-o"),
    option("data", str | None, "DATA", f"Samples that show it: {options.DATA_FORMS}. Default: made-up inputs."),
    option("tolerance", float | None, "X", "Per cent of output error that is no difference. Default: by precision."),
    flag("scramble", "Replace weights and data with random values, where the symptom survives that."),
    flag("check", "Only run both, and exit with 1 if they differ or one crashes."),
    options.BATCH,
    options.SHAPES,
    *options.SIDES,
    *options.TASK,
    *options.TARGET,
    options.SEED,
)
def repro(engines: options.Pair, **given: Any) -> object:
    """Shrink a difference or a crash to a small case."""
    if len(engines) != 2:
        raise halfstep.UsageError(f"repro compares two engines, and was given {len(engines)}. They may be one file.")
    return halfstep.repro(*engines, **given)
