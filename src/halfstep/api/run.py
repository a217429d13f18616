import os
from typing import Unpack

from halfstep.arguments.checks import claim_output
from halfstep.arguments.data import find_task, open_data
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import RunOptions
from halfstep.data.feeds import Data
from halfstep.errors import OutputError
from halfstep.overwrites import FilePath
from halfstep.report.arrays import run_and_stack
from halfstep.results import RunResult
from halfstep.runtime.engine import ready_to_serve


@command
def run(engine: EngineLike, input: Data, output: FilePath | None = None, **options: Unpack[RunOptions]) -> RunResult:
    """Run every sample. The stacked outputs go to the .npz file `output`, or without one into the result."""
    claim_output(output, "output")
    if output is not None and os.fspath(output).lower().endswith(".npy"):
        raise OutputError(f"Cannot write {output}: the outputs are an archive of arrays by name. End the name in .npz.")
    (source,) = read_sources([engine], options)
    dataset = open_data(input, source.file.graph, task=find_task(options, {source.name: source.file}))
    return run_and_stack(ready_to_serve(source.open()), dataset, options["batch"], output)
