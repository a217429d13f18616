"""Formulas with row operations: norms, softmax and per-row quantisation, in a few passes while the row is in cache.

A step's level is how many row operations it waits for. Pass n computes what the row operations of level n + 1 reduce,
and stores the results of level n. What a later pass needs again is kept in scratch memory.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Code, Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.formulas import Rendering
from halfstep.backends.cpu.kernels import elementwise
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import always, is_fixed, round_up, typical
from halfstep.ir.sizes.caches import size_cache
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import ROW_OPS, Formula, Step
from halfstep.layers.kinds import identity_for
from halfstep.layers.tensor import F32, I64

_WIDEST = 64
_SHORTEST = 4  # Many rows no longer than this go side by side in the lanes.
_IGNORING_NAN: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "max": Value.at_least,
    "min": Value.at_most,
}
_PAIRWISE = {"row_sum": "add", "row_max": "max", "row_min": "min"}


class _Steps(list[Step]):
    def add(self, step: Step, *args: int) -> int:
        self.append(step._replace(args=args))
        return len(self) - 1


def _varying_steps(formula: Formula, operands_vary: tuple[bool, ...]) -> list[bool]:
    """Whether each step's value changes along a row."""
    varies: list[bool] = []
    for op, args, _, number in formula.steps:
        moves = operands_vary[int(number)] if op == "load" else any(varies[arg] for arg in args)
        varies.append(moves and op not in ROW_OPS)
    return varies


def _with_early_extremes(formula: Formula, operands_vary: tuple[bool, ...]) -> Formula:
    """max(x - u) as max(x) - u, which need not wait for u. They are equal, as rounding keeps values in order."""
    varies, steps = _varying_steps(formula, operands_vary), _Steps()
    moved: list[int] = []
    for step in formula.steps:
        inner = formula.steps[step.args[0]] if step.op in ("row_max", "row_min") else None
        if inner and inner.op == "sub" and varies[inner.args[0]] and not varies[inner.args[1]]:
            moved.append(steps.add(inner, steps.add(step, moved[inner.args[0]]), moved[inner.args[1]]))
        else:
            moved.append(steps.add(step, *(moved[arg] for arg in step.args)))
    return Formula(tuple(steps), tuple(moved[result] for result in formula.results))


def _written_out(placed: PlacedLayer) -> PlacedLayer:
    """A layer of short rows as an elementwise one, with a tensor of its own for each position in a row."""
    layer = placed.layer

    def columns(place: Strided | None) -> list[Strided]:
        assert place is not None
        _, _, shape, strides, _ = whole = place.broadcast(layer.shape)
        count = 1 if same(strides[-1], 0) else shape[-1]
        return [whole.with_axes(shape[:-1], strides[:-1], column * strides[-1]) for column in range(count)]

    operands, outputs = ([columns(place) for place in places] for places in (placed.operands, placed.outputs))
    formula = _written_out_formula(layer.epilogue, layer.shape[-1], tuple(map(len, operands)), tuple(map(len, outputs)))
    flat_operands, flat_outputs = (tuple(each for row in rows for each in row) for rows in (operands, outputs))
    return PlacedLayer(replace(layer, shape=layer.shape[:-1], epilogue=formula), (), flat_operands, flat_outputs)


@size_cache(maxsize=64)
def _written_out_formula(formula: Formula, length: int, operands: tuple[int, ...], outputs: tuple[int, ...]) -> Formula:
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


class _RowPasses:
    """Each operand and output is a pointer to its row, and whether it moves along the row."""

    def __init__(self, formula: Formula, operands_vary: tuple[bool, ...]) -> None:
        self._formula = formula = _with_early_extremes(formula, operands_vary)
        self._varies = _varying_steps(formula, operands_vary)
        self._levels: list[int] = []
        for op, args, _, _ in formula.steps:
            self._levels.append(max((self._levels[arg] for arg in args), default=0) + (op in ROW_OPS))
        self._kept = [
            position
            for position, step in enumerate(formula.steps)
            if self._varies[position] and step.args and step.dtype == F32 and self._is_needed_later(position)
        ]

    def _is_needed_later(self, position: int) -> bool:
        readers = (
            index for index, step in enumerate(self._formula.steps) if position in step.args and step.op not in ROW_OPS
        )
        return any(self._levels[index] > self._levels[position] for index in readers)

    def scratch_bytes(self, length: int) -> int:
        return 4 * len(self._kept) * round_up(length, _WIDEST)

    def emit(
        self,
        length: Value,
        width: int,
        operands: list[tuple[Pointer, bool]],
        outputs: list[tuple[Pointer, bool]],
        scratch: Pointer,
        following: list[Pointer],
    ) -> None:
        """`following` are the next rows. The last pass fetches them, as it has the least to wait for."""
        code, steps = length.code, self._formula.steps
        uniform = Rendering(code, self._formula, lambda index: operands[index][0].load())
        pitch = (length + (_WIDEST - 1)) & -_WIDEST
        slots = {position: scratch.of(F32) + pitch * index for index, position in enumerate(self._kept)}
        stashed: list[int] = []

        def rendering(lane: Value, span: Span) -> Rendering:
            values = Rendering(code, self._formula, lambda i: (operands[i][0] + lane).load(span), real=span.mask)
            values.values = uniform.values | {
                position: (slots[position] + lane).load(Span(span.width)) for position in stashed
            }
            return values

        for level in range(max(self._levels) + 1):
            for position in range(len(steps)):
                if self._levels[position] == level and not self._varies[position]:
                    uniform[position]
            stores = [
                (out, result)
                for out, result in zip(outputs, self._formula.results, strict=True)
                if self._levels[result] == level
            ]
            for (target, moves), result in stores:
                if not moves:
                    target.store(
                        uniform[result] if not self._varies[result] else rendering(code.value(0, I64), Span())[result]
                    )
            reducing = [p for p, step in enumerate(steps) if step.op in ROW_OPS and self._levels[p] == level + 1]
            totals = {position: _Total(code, steps[position].op.removeprefix("row_"), width) for position in reducing}
            if not totals and not any(moves for (_, moves), _ in stores):
                continue
            for lane, span in code.spans(length, width):
                values = rendering(lane, span)
                for row in following if not totals else ():
                    for offset in range(0, width, CACHE_LINE // row.dtype.itemsize):
                        (row + lane + offset).prefetch()
                for position, total in totals.items():
                    total.add(values[steps[position].args[0]], span)
                for (target, moves), result in stores:
                    if moves:
                        (target + lane).store(values[result], span)
                fresh = [position for position in slots if position in values.values and position not in stashed]
                for position in fresh:
                    (slots[position] + lane).store(values[position])
            stashed += fresh
            uniform.values |= {position: total.result() for position, total in totals.items()}


_row_passes = size_cache(maxsize=256)(_RowPasses)


class _Total:
    """The sum, maximum or minimum of a row. NaN is looked for apart, which keeps it out of the chain of comparisons."""

    def __init__(self, code: Code, op: str, width: int) -> None:
        self._op, self._combine = op, _IGNORING_NAN[op]
        self._lanes = Variable(code.value(identity_for(op, F32), F32).spread(width))
        self._nan = Variable(code.value(0, F32).spread(width // 2))

    def add(self, x: Value, span: Span) -> None:
        x, half = x.spread(span.width), span.width // 2
        x = span.mask.choose(x, identity_for(self._op, F32)) if span.mask else x
        self._lanes.set(self._combine(self._lanes.get(), x))
        if self._op != "sum":
            either = x.lanes(range(half)).is_nan() | x.lanes(range(half, span.width)).is_nan()
            self._nan.set(either.choose(math.nan, self._nan.get()))

    def result(self) -> Value:
        total = self._lanes.get().fold(self._combine)
        return total if self._op == "sum" else total - self._nan.get().fold(operator.add)


@dataclass(frozen=True)
class Rows:
    epilogue: Epilogue
    width: int

    @property
    def passes(self) -> _RowPasses:
        return _row_passes(self.epilogue.formula, tuple(each.by_lane for each in self.epilogue.operands))

    def emit(self, code: KernelCode) -> None:
        epilogue, zero = self.epilogue, code.value(0, I64)
        for row in code.my_range("rows"):
            operands, outputs = (
                [(each.at(code, zero, row), each.by_lane) for each in tensors]
                for tensors in (epilogue.operands, epilogue.outputs)
            )
            after = (row + 1).at_most(code.number("rows") - 1)
            streams = [each for each in epilogue.operands + epilogue.outputs if each.by_row and each.by_lane]
            following = [each.at(code, zero, after) for each in streams]
            self.passes.emit(code.number("length"), self.width, operands, outputs, code.scratch, following)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    *leading, length = placed.layer.shape
    rows, lanes = math.prod(leading), machine.isa.lanes
    if is_fixed(length) and length <= _SHORTEST and typical(rows) >= lanes:
        return elementwise.GENERATOR.launches(_written_out(placed), tactic, machine)
    arguments: dict[str, Argument] = {"rows": rows, "length": length}
    epilogue = Epilogue.bound(placed, lambda place: place, 0, arguments)
    kernel = Rows(epilogue, 4 if always(length <= 4) else (4 if same(length % (4 * lanes), 0) else 2) * lanes)
    cycles = rows * (length / lanes * epilogue.cycles + 80)
    return [Launch(kernel, arguments, machine.tasks_for(rows, cycles), cycles, kernel.passes.scratch_bytes(length))]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, ()), only_tactic("rows"), _launches)
