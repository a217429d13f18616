"""Other forms of a formula with row operations, which give its values in fewer passes."""

from dataclasses import replace
from functools import lru_cache, reduce

from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.expression import ROW_OPS, Formula, Step

_PAIRWISE = {"row_sum": "add", "row_max": "max", "row_min": "min"}


def varying_steps(formula: Formula, operands_vary: tuple[bool, ...]) -> list[bool]:
    """Whether each step's value changes along a row."""
    varies: list[bool] = []
    for op, args, _, number in formula.steps:
        moves = operands_vary[int(number)] if op == "load" else any(varies[arg] for arg in args)
        varies.append(moves and op not in ROW_OPS)
    return varies


class _Steps(list[Step]):
    def add(self, step: Step, *args: int) -> int:
        self.append(step._replace(args=args))
        return len(self) - 1


def with_early_extremes(formula: Formula, operands_vary: tuple[bool, ...]) -> Formula:
    """max(x - u) as max(x) - u, which need not wait for u. They are equal, as rounding keeps values in order."""
    varies, steps = varying_steps(formula, operands_vary), _Steps()
    moved: list[int] = []
    for step in formula.steps:
        inner = formula.steps[step.args[0]] if step.op in ("row_max", "row_min") else None
        if inner and inner.op == "sub" and varies[inner.args[0]] and not varies[inner.args[1]]:
            moved.append(steps.add(inner, steps.add(step, moved[inner.args[0]]), moved[inner.args[1]]))
        else:
            moved.append(steps.add(step, *(moved[arg] for arg in step.args)))
    return Formula(tuple(steps), tuple(moved[result] for result in formula.results))


def written_out(placed: PlacedLayer) -> PlacedLayer:
    """A layer of short rows as an elementwise one, with a tensor of its own for each position in a row."""
    layer = placed.layer

    def columns(place: Strided | None) -> list[Strided]:
        assert place is not None
        _, _, shape, strides, _ = whole = place.broadcast(layer.shape)
        count = shape[-1] if strides[-1] else 1
        return [whole.with_axes(shape[:-1], strides[:-1], column * strides[-1]) for column in range(count)]

    operands, outputs = ([columns(place) for place in places] for places in (placed.operands, placed.outputs))
    formula = _written_out(layer.epilogue, layer.shape[-1], tuple(map(len, operands)), tuple(map(len, outputs)))
    flat_operands, flat_outputs = (tuple(each for row in rows for each in row) for rows in (operands, outputs))
    return PlacedLayer(replace(layer, shape=layer.shape[:-1], epilogue=formula), (), flat_operands, flat_outputs)


@lru_cache(maxsize=64)
def _written_out(formula: Formula, length: int, operands: tuple[int, ...], outputs: tuple[int, ...]) -> Formula:
    """`operands` and `outputs` say how many columns each has: `length`, or one for the whole row."""
    steps = _Steps()
    columns: list[list[int]] = []
    for step in formula.steps:
        args = [columns[arg] for arg in step.args]
        if step.op == "load":
            first = sum(operands[: int(step.number)])
            columns.append([steps.add(step._replace(number=first + i)) for i in range(operands[int(step.number)])])
        elif step.op in ROW_OPS:
            pairwise = step._replace(op=_PAIRWISE[step.op])
            row = args[0] * (length // len(args[0]))
            columns.append([reduce(lambda a, b, pairwise=pairwise: steps.add(pairwise, a, b), row)])  # type: ignore[misc]
        else:
            count = max(map(len, args), default=1)
            columns.append([steps.add(step, *(arg[i % len(arg)] for arg in args)) for i in range(count)])
    results = ((columns[result] * length)[:count] for result, count in zip(formula.results, outputs, strict=True))
    return Formula(tuple(steps), tuple(each for row in results for each in row))
