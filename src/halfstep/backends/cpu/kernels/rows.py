"""Formulas with row operations: norms, softmax and per-row quantisation, in a few passes while the row is in cache.

A step's level is how many row operations it waits for. Pass n computes what the row operations of level n + 1 reduce,
and stores the results of level n. What a later pass needs again is kept in scratch memory. Several rows take
each pass together, so that none waits for its own sums, roots and divisions.
"""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Code, Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.formulas import Rendering
from halfstep.backends.cpu.kernels import elementwise
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue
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
_VALUES_IN_A_GROUP = 512, 2048
"""For a plain norm, which mostly waits for memory, and for more passes. Both fit the first level of cache."""
_LONGEST_COMPILED = 192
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
        self.depth = max(self._levels)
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
        """For each row of a group."""
        return 4 * len(self._kept) * round_up(length, _WIDEST)

    def emit(self, group: "_Group", length: Value, width: int, scratch: Pointer) -> None:
        code, steps, outputs = length.code, self._formula.steps, group.epilogue.outputs
        statistics = _Statistics(group, self._formula)
        pitch = (length + (_WIDEST - 1)) & -_WIDEST
        streams = [each for each in group.epilogue.operands + outputs if each.by_row and each.by_lane]
        stashed: list[int] = []
        for level in range(self.depth + 1):
            statistics.compute(p for p in range(len(steps)) if self._levels[p] == level and not self._varies[p])
            stores = [
                pair for pair in zip(outputs, self._formula.results, strict=True) if self._levels[pair[1]] == level
            ]
            reducing = [p for p, step in enumerate(steps) if step.op in ROW_OPS and self._levels[p] == level + 1]
            if not reducing and not stores:
                continue
            sums = {position: group.column(F32) for position in reducing}
            # The first pass waits for its own rows. The others share out the fetching of the next group's.
            fetched = streams[level - 1 :: self.depth] if level else []
            for index in code.range(group.size):
                row = scratch.of(F32) + index * pitch * len(self._kept)
                slots = {position: row + pitch * at for at, position in enumerate(self._kept)}
                this = _Row(group, index, statistics.of_row(index), slots, fetched)
                totals = {position: _Total(code, steps[position].op.removeprefix("row_"), width) for position in sums}
                stashed = self._pass(this, length, width, stashed, stores, totals)
                for position, total in totals.items():
                    (sums[position] + index).store(total.result())
            statistics.rendering.values |= {position: group.side_by_side(column) for position, column in sums.items()}

    def _pass(
        self,
        row: "_Row",
        length: Value,
        width: int,
        stashed: list[int],
        stores: list[tuple[Access, int]],
        totals: dict[int, "_Total"],
    ) -> list[int]:
        """Gives the steps that are in scratch memory after it."""
        code, (group, index, statistics, slots, _) = length.code, row
        operands = [group.at(each, index) for each in group.epilogue.operands]
        targets = [(group.at(each, index), result) for each, result in stores if each.by_lane]

        def rendering(lane: Value, span: Span) -> Rendering:
            values = Rendering(code, self._formula, lambda i: (operands[i] + lane).load(span), real=span.mask)
            values.values = statistics | {at: (slots[at] + lane).load(Span(span.width)) for at in stashed}
            return values

        for output, result in stores:
            if not output.by_lane:
                group.at(output, index).store(rendering(code.value(0, I64), Span())[result])
        following, fresh = [group.after(each, index) for each in row.fetched], []
        for lane, span in code.spans(length, width) if totals or targets else ():
            values = rendering(lane, span)
            for stream in following:
                for offset in range(0, width, CACHE_LINE // stream.dtype.itemsize):
                    (stream + lane + offset).prefetch(1)
            for position, total in totals.items():
                total.add(values[self._formula.steps[position].args[0]], span)
            for target, result in targets:
                (target + lane).store(values[result], span)
            fresh = [position for position in slots if position in values.values and position not in stashed]
            for position in fresh:
                (slots[position] + lane).store(values[position])
        return stashed + fresh


class _Group(NamedTuple):
    """Rows that take each pass together. There are no more than a vector has lanes."""

    code: KernelCode
    epilogue: Epilogue
    first: Value
    size: Value

    def at(self, tensor: Access, index: Value) -> Pointer:
        return tensor.at(self.code, self.code.value(0, I64), self.first + index)

    def after(self, tensor: Access, index: Value) -> Pointer:
        """The same row of the next group."""
        return self.at(tensor, (index + self.size).at_most(self.code.number("rows") - 1 - self.first))

    def column(self, dtype: np.dtype) -> Pointer:
        """Room for a value of each row."""
        return self.code.stack(I64, self.code.isa.lanes).of(dtype)

    def side_by_side(self, column: Pointer) -> Value:
        """Spare lanes repeat the first, so they overflow only if it does."""
        width, mask = self.code.first_lanes(self.size, self.code.isa.lanes)
        assert mask is not None
        return mask.choose(column.load(Span(width)), column.load())


class _Row(NamedTuple):
    group: _Group
    place: Value
    statistics: dict[int, Value]
    slots: dict[int, Pointer]
    fetched: list[Access]


class _Statistics:
    """The steps that have one value a row, computed for a group's rows side by side in a vector."""

    def __init__(self, group: _Group, formula: Formula) -> None:
        self._group = group
        self.rendering = Rendering(group.code, formula, self._operand)
        self._columns: dict[int, Pointer] = {}

    def _operand(self, position: int) -> Value:
        group, tensor = self._group, self._group.epilogue.operands[position]
        if not tensor.by_row:
            return group.at(tensor, group.code.value(0, I64)).load()
        column = group.column(tensor.dtype)
        for index in group.code.range(group.size):
            (column + index).store(group.at(tensor, index).load())
        return group.side_by_side(column)

    def compute(self, positions: Iterable[int]) -> None:
        for position in positions:
            if (value := self.rendering[position]).width:
                self._columns[position] = self._group.column(value.dtype)
                self._columns[position].store(value)

    def of_row(self, index: Value) -> dict[int, Value]:
        return self.rendering.values | {position: column[index] for position, column in self._columns.items()}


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
    length: int | None
    """That of short rows is compiled in."""

    @property
    def passes(self) -> _RowPasses:
        return _row_passes(self.epilogue.formula, tuple(each.by_lane for each in self.epilogue.operands))

    def emit(self, code: KernelCode) -> None:
        (start, end), step = code.share(code.number("rows")), code.number("group")
        length = code.value(code.size("length", self.length), I64)
        for first in code.range(start, end, step):
            group = _Group(code, self.epilogue, first, (end - first).at_most(step))
            self.passes.emit(group, length, self.width, code.scratch)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    *leading, length = placed.layer.shape
    rows, lanes = math.prod(leading), machine.isa.lanes
    if is_fixed(length) and length <= _SHORTEST and typical(rows) >= lanes:
        return elementwise.GENERATOR.launches(_written_out(placed), tactic, machine)
    arguments: dict[str, Argument] = {"rows": rows, "length": length}
    epilogue = Epilogue.bound(placed, lambda place: place, 0, arguments)
    vectors = 1 if always(length <= lanes) else 4 if same(length % (4 * lanes), 0) else 2
    width = 4 if always(length <= 4) else vectors * lanes
    kernel = Rows(epilogue, width, length if is_fixed(length) and length <= _LONGEST_COMPILED else None)
    values = _VALUES_IN_A_GROUP[kernel.passes.depth > 2]
    arguments["group"] = group = min(max(values // max(typical(length), 1), 1), lanes)
    cycles, scratch = rows * (length / lanes * epilogue.cycles + 30), group * kernel.passes.scratch_bytes(length)
    return [Launch(kernel, arguments, machine.tasks_for(rows, cycles), cycles, scratch)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, ()), only_tactic("rows"), _launches)
