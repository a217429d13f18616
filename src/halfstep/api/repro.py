import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Unpack

import numpy as np

from halfstep import progress
from halfstep.arguments.checks import FilePath, check_amount, check_count, writes
from halfstep.arguments.data import open_data
from halfstep.arguments.engines import EngineLike, Source, read_sources, shared_inputs
from halfstep.arguments.options import Options, Shapes, parse_shapes
from halfstep.arguments.task import Data, find_task
from halfstep.data.arrays import file_format, open_arrays
from halfstep.data.feeds import readable_twice
from halfstep.diagnose.repro.cases import Case
from halfstep.diagnose.repro.folder import check_folder, rerun_command, write_folder
from halfstep.diagnose.repro.runner import Runner
from halfstep.diagnose.repro.scramble import scramble as scramble_case
from halfstep.diagnose.repro.shrink import shrink
from halfstep.diagnose.repro.trial import Judge, Symptom
from halfstep.errors import DataError, UsageError
from halfstep.findings import Finding
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, Header
from halfstep.ops.shapes import default_shapes
from halfstep.results import ReproResult
from halfstep.runtime.accepted_inputs import guessed_feeds
from halfstep.runtime.file import EngineFile
from halfstep.tasks.task import Task

_TOLERANCES = {"tf32": 0.5, "fp16": 0.5, "bf16": 4.0}
"""In per cent, when both sides are in that precision: more than the order of a sum explains."""
_FINEST_TOLERANCE = 0.01


@writes()
def repro(
    a: EngineLike,
    b: EngineLike,
    output: FilePath | None = None,
    *,
    data: Data = None,
    tolerance: float | None = None,
    scramble: bool = False,
    check: bool = False,
    batch: int | None = None,
    shapes: Shapes | None = None,
    task: str | None = None,
    device: str | None = None,
    device_a: str | None = None,
    device_b: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> ReproResult:
    """Shrink a difference between A and B, or a crash, and write it to the folder `output`.

    That is by default `repro`, or the first of `repro-2`, `repro-3` and so on that is free.
    With `check`, only run both: nothing is written, and a difference or crash clears `passed`.
    """
    check_amount("--tolerance", tolerance)
    check_count("--batch", batch)
    check_count("--seed", seed, 0)
    given = parse_shapes("--shapes", shapes)
    if given and data is not None:
        raise UsageError("--shapes and --data both set the inputs' sizes. Give one of them.")
    output = _free_folder() if output is None else output
    if not check:
        check_folder(Path(output))
    sources = read_sources([a, b], device, threads, options, beside=(device_a, device_b))
    first, second = sources = [source.on(own) for source, own in zip(sources, (device_a, device_b), strict=True)]
    found_task = None if data is None else find_task(task, options, {each.name: each.file for each in sources})
    if data is not None and any(each.file.graph.defaults for each in sources):
        names = open_data(data := readable_twice(data), first.file.graph, task=found_task).array_names
        first, second = sources = [source.fed(names) for source in sources]
    shared = _shared_outputs(first, second)
    graph = replace(first.file.graph, inputs=shared_inputs(sources))
    if data is None:
        feeds = guessed_feeds(graph, default_shapes(graph, given or second.file.metadata.shapes), seed, fixed=given)
    else:
        feeds = _feeds(data, graph, found_task, batch)
    if tolerance is None:
        tolerance = min(_TOLERANCES.get(each.file.metadata.precision, _FINEST_TOLERANCE) for each in sources)

    with closing(Runner(first.target)) as runs_a, closing(Runner(second.target)) as runs_b:
        judge = Judge(runs_a, runs_b, tolerance)
        cases = (Case(_unlabelled(first.file), _unlabelled(second.file), feed) for feed in feeds)
        found = _first_symptom(judge, [_first_accepted(judge, cases)] if data is None else cases, shared)
        result = _described(found, found, sources, tolerance)
        if check or not result.found:
            return replace(result, passed=not (check and result.found))
        smallest, private = shrink(found, judge), None
        if scramble:
            with progress.step("Scrambling"):
                smallest, private = scramble_case(smallest, judge, seed)
    command = rerun_command(first.target, second.target, tolerance)
    files = write_folder(Path(output), smallest, (first.target, second.target), command)
    return replace(
        _described(smallest, found, sources, tolerance),
        output=os.fspath(output),
        files=files,
        command=command,
        scrambled=private == (),
        findings=tuple(_privacy(private)),
    )


def _free_folder() -> str:
    names = chain(["repro"], (f"repro-{number}" for number in count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _unlabelled(file: EngineFile) -> EngineFile:
    """A repro goes to strangers, who need none of what the model says of itself."""
    return replace(file, graph=replace(file.graph, defaults=(), header=Header()))


def _shared_outputs(a: Source, b: Source) -> list[str]:
    inputs = [{spec.name: (spec.dtype, spec.onnx_type) for spec in each.file.graph.inputs} for each in (a, b)]
    theirs = {spec.name for spec in a.file.graph.outputs}
    shared = [spec.name for spec in b.file.graph.outputs if spec.name in theirs]
    if inputs[0] != inputs[1] or not shared:
        raise UsageError(f"{a.name} and {b.name} have other inputs or outputs. Give two forms of one model.")
    if any(kind is not None for _, kind in inputs[0].values()):
        raise UsageError(f"{a.name} takes a sequence, map or optional, which a repro cannot store. Export it without.")
    return shared


def _feeds(data: Data, graph: Graph, task: Task | None, batch: int | None) -> Iterator[Feed]:
    """A repro's own input is one feed, whose arrays need not have a batch axis."""
    is_fixed = all(
        spec.shape is not None and all(isinstance(size, int) for size in spec.shape) for spec in graph.inputs
    )
    if is_fixed and isinstance(data, str | os.PathLike) and Path(data).is_file() and file_format(Path(data)) == "npz":
        with suppress(DataError):
            return iter(
                [check_feed(graph.inputs, {name: np.asarray(v[...]) for name, v in open_arrays(Path(data)).items()})]
            )
    return (check_feed(graph.inputs, each.feed) for each in open_data(data, graph, task=task).batches(batch))


def _first_accepted(judge: Judge, guesses: Iterator[Case]) -> Case:
    """Made-up inputs that both sides refuse are at fault themselves, and no crash."""
    refusals = []
    for case in guesses:
        outcome = judge.a.run(case.a, case.feed)
        if not outcome.is_bad_input or not judge.b.run(case.b, case.feed).is_bad_input:
            return case
        refusals.append(outcome.detail)
    raise DataError(f"Both sides refuse every made-up input. {refusals[0]} Give --data.")


def _first_symptom(judge: Judge, cases: Iterable[Case], outputs: list[str]) -> Symptom:
    """Or, if there is none, the largest difference."""
    largest = None
    for case in progress.track(cases, "Looking for the difference"):
        found = judge.observe(case.cut({}, outputs))
        if refusal := found.a.refusal or found.b.refusal:
            raise refusal
        if largest is None or found.difference > largest.difference:
            largest = found
        if found.difference > judge.tolerance:
            break
    assert largest is not None, "a data set is never empty"
    return largest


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


def _privacy(private: tuple[str, ...] | None) -> Iterator[Finding]:
    if private is None:
        message = "The folder holds some of your weights, and an input computed from your data if you gave any."
        yield Finding("private-data", message, "Add --scramble to replace them with random values.")
    elif private:
        message = f"The folder holds the real values of {', '.join(private)}, which the symptom or the model needs."
        yield Finding("private-data", message, "Check that you may share those, or try another --seed.")
