from typing import Any

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command
from halfstep.cli.options import option


@command(
    option("min_speedup", float | None, "X", "Exit with 1 unless each engine is X times as fast as A."),
    options.STRICT,
    option("margin", float, "X", "Speeds within this many per cent are the same.", 2.0),
    option("rounds", int | None, "N", "Default: as many as fit in 1.5 s for each engine, and at least 30."),
    option("data", str | None, "DATA", "Time on the first batch of these samples. Default: made-up inputs."),
    options.BATCH,
    options.SHAPES,
    option("streams", int | None, "N", "Time N callers at once, and judge throughput. They share out the cores."),
    options.flag("profile", "List every layer: on the CPU against measured limits, by the time to be won."),
    options.REPORT,
    *options.TASK,
    *options.TARGET,
    options.SEED,
)
def bench(engines: options.Engines, **given: Any) -> object:
    """Time engines, and judge each against the first."""
    return halfstep.bench(*engines, **given)
