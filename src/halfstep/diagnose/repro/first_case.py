"""From a repro's arguments to the first case that shows the symptom."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from halfstep import progress
from halfstep.arguments.data import open_data
from halfstep.arguments.engines import Source
from halfstep.data.arrays import file_format, open_arrays
from halfstep.data.feeds import Data
from halfstep.diagnose.repro.cases import Case
from halfstep.diagnose.repro.trial import Judge, Symptom
from halfstep.errors import DataError, UsageError
from halfstep.findings import Finding
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, Header
from halfstep.runtime.file import EngineFile
from halfstep.tasks.task import Task


def free_folder() -> str:
    names = chain(["repro"], (f"repro-{number}" for number in count(2)))
    return next(name for name in names if not os.path.lexists(name))


def anonymous(file: EngineFile) -> EngineFile:
    """A repro goes to strangers, who need none of what the model says of itself."""
    return replace(file, graph=replace(file.graph, defaults=(), header=Header()))


def shared_outputs(a: Source, b: Source) -> list[str]:
    inputs = [{spec.name: (spec.dtype, spec.onnx_type) for spec in each.file.graph.inputs} for each in (a, b)]
    theirs = {spec.name for spec in a.file.graph.outputs}
    shared = [spec.name for spec in b.file.graph.outputs if spec.name in theirs]
    if inputs[0] != inputs[1] or not shared:
        raise UsageError(f"{a.name} and {b.name} have other inputs or outputs. Give two forms of one model.")
    if any(kind is not None for _, kind in inputs[0].values()):
        raise UsageError(f"{a.name} takes a sequence, map or optional, which a repro cannot store. Export it without.")
    return shared


def feeds_in(data: Data, graph: Graph, task: Task | None, batch: int | None) -> Iterator[Feed]:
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


def first_accepted(judge: Judge, guesses: Iterator[Case]) -> Case:
    """Made-up inputs that both sides refuse are at fault themselves, and no crash."""
    refusals = []
    for case in guesses:
        outcome = judge.a.run(case.a, case.feed)
        if not outcome.is_bad_input or not judge.b.run(case.b, case.feed).is_bad_input:
            return case
        refusals.append(outcome.detail)
    raise DataError(f"Both sides refuse every made-up input. {refusals[0]} Give --data.")


def first_symptom(judge: Judge, cases: Iterable[Case], outputs: list[str]) -> Symptom:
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


def privacy_findings(private: tuple[str, ...] | None) -> Iterator[Finding]:
    if private is None:
        message = "The folder holds some of your weights, and an input computed from your data if you gave any."
        yield Finding("private-data", message, "Add --scramble to replace them with random values.")
    elif private:
        message = f"The folder holds the real values of {', '.join(private)}, which the symptom or the model needs."
        yield Finding("private-data", message, "Check that you may share those, or try another --seed.")
