"""The search for a smaller case: fewer layers, fewer nodes, and then less input."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from halfstep import progress
from halfstep.diagnose.repro.cases import Case
from halfstep.diagnose.repro.trial import Judge, Symptom
from halfstep.ir.graph import Feed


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
