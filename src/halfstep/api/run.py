import os
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from halfstep.arguments.checks import claim_output
from halfstep.arguments.data import find_task, open_data
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import RunOptions
from halfstep.data.feeds import Data
from halfstep.errors import OutputError
from halfstep.overwrites import FilePath
from halfstep.report.answers import write_answers
from halfstep.report.arrays import stack_outputs
from halfstep.report.drawing import drawing
from halfstep.report.running import Running
from halfstep.results import RunResult
from halfstep.runtime.engine import ready_to_serve


@command
def run(engine: EngineLike, input: Data, output: FilePath | None = None, **options: Unpack[RunOptions]) -> RunResult:
    """Run every sample. An .npz `output` gets the stacked outputs, and a .json one the decoded answers.

    Without one, the stacked outputs are in the result.
    """
    claim_output(output, "output")
    if (suffix := Path(output or "").suffix.lower()) not in ("", ".npz", ".json"):
        raise OutputError(f"Cannot write {output}. End the name in .npz for the outputs, or in .json for the answers.")
    (source,) = read_sources([engine], options)
    task, folder = find_task(options, {source.name: source.file}), options["draw"]
    dataset = open_data(input, source.file.graph, task=task).without_labels()
    running = Running(ready_to_serve(source.open()), dataset, options["batch"])
    results = running if folder is None else drawing(running, task, folder)
    result = write_answers(results, task, output) if output and suffix == ".json" else stack_outputs(results, output)
    draw = None if folder is None else os.fspath(folder)
    return replace(result, draw=draw, findings=(*running.findings, *result.findings))
