"""The search for a case that shows the symptom, and then for a smaller one: fewer layers, nodes and inputs."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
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
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph
from halfstep.tasks.task import Task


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


def shrink(symptom: Symptom, judge: Judge) -> Symptom:
    with progress.step("Shrinking the batch"):
        symptom = _cropped(symptom, judge, range(1))
    with progress.step("Shrinking the model"):
        symptom = _narrowed(symptom, judge, _layers_or_nodes(symptom.case))
        if symptom.output and len(symptom.case.outputs) > 1:
            symptom = judge.confirm(symptom.case.cut({}, [symptom.output]), symptom) or symptom
        symptom = _narrowed(symptom, judge, [[name] for name in symptom.case.joints])
    with progress.step("Shrinking the input"):
        return _cropped(symptom, judge, range(max(map(len, symptom.case.shapes.values()), default=0)))


def _layers_or_nodes(case: Case) -> list[list[str]]:
    try:
        return case.layer_joints()
    except Exception:  # The crash that is being shrunk may lie in lowering itself.
        return [[name] for name in case.joints]


def _narrowed(symptom: Symptom, judge: Judge, steps: Sequence[Sequence[str]]) -> Symptom:
    """The shortest run of steps that shows it. Each step is the tensors that one layer or node makes."""
    if len(steps) < 2 or (values := _values(symptom, judge, [name for step in steps for name in step])) is None:
        return symptom
    whole = symptom.case

    def window(start: int, stop: int) -> Symptom | None:
        found = trace(start, stop)
        return found if found and found.is_as_plain_as(symptom) else None

    @cache
    def trace(start: int, stop: int) -> Symptom | None:
        inside = [name for step in steps[start:stop] for name in step]
        given = {name: values[name] for step in steps[:start] for name in step}
        case = whole.cut(given, inside)
        ends = [name for name in inside if _is_needed_outside(name, case, whole)]
        ends += [name for name in whole.outputs if name not in values and stop == len(steps)]
        return judge.trace(whole.cut(given, ends), symptom)

    start, stop = 0, len(steps)
    while stop - start > 1:
        middle = (start + stop) // 2
        halves = [(found, span) for span in ((start, middle), (middle, stop)) if (found := trace(*span))]
        if len(halves) > 1:  # A half that differs alone is the source, however much the other magnifies it.
            halves = [(found, span) for found, span in halves if found.is_as_plain_as(symptom)]
        if not halves:  # It needs steps on both sides of the middle, so draw in each end as far as it goes.
            stop = middle + 1 + bisect_left(range(middle + 1, stop), True, key=lambda end: bool(window(start, end)))
            start += bisect_left(range(start + 1, middle), True, key=lambda first: not window(first, stop))
            return window(start, stop) or symptom
        symptom, (start, stop) = max(halves, key=lambda each: each[0].difference)
    return symptom


def _is_needed_outside(tensor: str, part: Case, whole: Case) -> bool:
    inside, everywhere = (len(case.b.graph.consumers.get(tensor, ())) for case in (part, whole))
    return tensor in whole.outputs or inside < everywhere or not inside


def _values(symptom: Symptom, judge: Judge, tensors: list[str]) -> Feed | None:
    """From A, unless only A crashes. If both do, zeros stand in."""
    case = symptom.case.cut({}, tensors)
    if all(symptom.crashes):
        types = case.inferred[1].types
        return {name: np.zeros(types[name].shape, types[name].dtype) for name in tensors}
    outcome = judge.b.run(case.b, case.feed) if symptom.a.crash else judge.a.run(case.a, case.feed)
    return outcome.outputs or None


def _cropped(symptom: Symptom, judge: Judge, axes: range) -> Symptom:
    for axis in axes:
        while smaller := next(
            filter(None, (judge.confirm(case, symptom) for case in _halves(symptom.case, axis))), None
        ):
            symptom = smaller
    return symptom


def _halves(case: Case, axis: int) -> Iterator[Case]:
    """The first and the last half of all inputs that are longer than 1 on an axis."""
    sizes = {name: shape[axis] for name, shape in case.shapes.items() if axis < len(shape) and shape[axis] > 1}
    for is_last in (False, True) if sizes else ():
        parts = {name: range(size // 2, size) if is_last else range(-(-size // 2)) for name, size in sizes.items()}
        yield case.fed({**case.feed, **{name: case.feed[name].take(part, axis) for name, part in parts.items()}})
