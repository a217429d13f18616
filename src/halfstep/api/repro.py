import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from halfstep import progress
from halfstep.arguments.checks import parse_shapes
from halfstep.arguments.data import find_task, open_data
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, Source, read_sources, shared_graph
from halfstep.arguments.options import ReproOptions
from halfstep.data.feeds import readable_twice
from halfstep.diagnose.repro.cases import Case
from halfstep.diagnose.repro.folder import (
    anonymous,
    check_folder,
    free_folder,
    privacy_findings,
    rerun_command,
    write_folder,
)
from halfstep.diagnose.repro.scramble import scramble
from halfstep.diagnose.repro.search import feeds_in, first_accepted, first_symptom, shared_outputs, shrink
from halfstep.diagnose.repro.trial import Judge, Runner, Symptom
from halfstep.errors import UsageError
from halfstep.ops.shapes import default_shapes
from halfstep.overwrites import FilePath
from halfstep.quantize.formats.table import format_named
from halfstep.results import ReproResult
from halfstep.runtime.synthetic_inputs import guessed_feeds


@command
def repro(a: EngineLike, b: EngineLike, output: FilePath | None = None, **options: Unpack[ReproOptions]) -> ReproResult:
    """Shrink a difference between A and B, or a crash, and write it to the folder `output`.

    That is by default `repro`, or the first of `repro-2`, `repro-3` and so on that is free.
    With `check`, only run both: nothing is written, and a difference or crash clears `passed`.
    """
    data, tolerance, check, seed = options["data"], options["tolerance"], options["check"], options["seed"]
    devices = options["device_a"], options["device_b"]
    given = parse_shapes("--shapes", options["shapes"])
    if given and data is not None:
        raise UsageError("--shapes and --data both set the inputs' sizes. Give one of them.")
    output = free_folder() if output is None else output
    if not check:
        check_folder(Path(output))
    sources = read_sources([a, b], options, beside=devices)
    first, second = sources = [source.on(own) for source, own in zip(sources, devices, strict=True)]
    found_task = None if data is None else find_task(options, {each.name: each.file for each in sources})
    if data is not None and any(each.file.graph.defaults for each in sources):
        names = open_data(data := readable_twice(data), first.file.graph, task=found_task).array_names
        first, second = sources = [source.fed(names) for source in sources]
    shared = shared_outputs(first, second)
    graph = shared_graph(sources)
    if data is None:
        feeds = guessed_feeds(graph, default_shapes(graph, given or second.file.metadata.shapes), seed, fixed=given)
    else:
        feeds = feeds_in(data, graph, found_task, options["batch"])
    if tolerance is None:
        tolerance = min(format_named(each.file.metadata.precision).kernel_tolerance for each in sources)

    with closing(Runner(first.target)) as runs_a, closing(Runner(second.target)) as runs_b:
        judge = Judge(runs_a, runs_b, tolerance)
        cases = (Case(anonymous(first.file), anonymous(second.file), feed) for feed in feeds)
        found = first_symptom(judge, [first_accepted(judge, cases)] if data is None else cases, shared)
        result = _described(found, found, sources, tolerance)
        if check or not result.found:
            return replace(result, passed=not (check and result.found))
        smallest, private = shrink(found, judge), None
        if options["scramble"]:
            with progress.step("Scrambling"):
                smallest, private = scramble(smallest, judge, seed)
    command = rerun_command(first.target, second.target, tolerance)
    files = write_folder(Path(output), smallest, (first.target, second.target), command)
    return replace(
        _described(smallest, found, sources, tolerance),
        output=os.fspath(output),
        files=files,
        command=command,
        scrambled=private == (),
        findings=tuple(privacy_findings(private)),
    )


def _described(symptom: Symptom, original: Symptom, sources: Sequence[Source], tolerance: float) -> ReproResult:
    return ReproResult(
        engines=(sources[0].name, sources[1].name),
        devices=(sources[0].target.device, sources[1].target.device),
        found=symptom.difference > tolerance,
        difference=symptom.difference,
        tolerance=tolerance,
        crashes=(symptom.a.failure, symptom.b.failure),
        nodes=symptom.case.nodes,
        shapes=symptom.case.shapes,
        original_difference=original.difference,
        original_nodes=len(original.case.nodes),
        original_shapes=original.case.shapes,
        findings=(),
    )
