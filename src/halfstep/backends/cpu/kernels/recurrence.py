"""The steps of a recurrent layer. A task takes one direction of some samples through all of them.

Each stage of a step is a small GEMM into scratch memory, and then the cell's formula. The panels of weights pass in
one order on even steps and in the other on odd ones, so a step starts with those that the cache still holds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.codegen.formulas import Rendering
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind, formula_cycles
from halfstep.backends.cpu.kernels.microkernel import FLOAT, Left, Microkernel, Right, Sums, Tile
from halfstep.backends.cpu.kernels.packing import pack
from halfstep.backends.cpu.kernels.staging import staged_pitch
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided, allocate
from halfstep.ir.quantization import PRECISION_OF
from halfstep.ir.sizes.arithmetic import divide_up, largest, round_up, smallest
from halfstep.layers.cells import CellStage
from halfstep.layers.kinds import Layer, Recurrence
from halfstep.layers.tensor import F32, I64

_MOST_SAMPLES = 48  # Of one task.
_CHAINS = 8  # The independent sums that it takes to hide the latency of a multiply-add.
_CELL_VECTORS = 2  # A cell is one long chain of arithmetic, so it works on several registers at once.


@dataclass(frozen=True)
class _WideningMicrokernel(Microkernel):
    """Multiplies floats by weights of any type, which it widens in registers."""

    def multiply_add(self, c: Value, a: Value, b: Value) -> Value:
        return a.times_plus(convert(b, F32), c)


@dataclass(frozen=True)
class RecurrentSteps:
    core: Recurrence
    hidden: int
    ukernel: Microkernel
    tile: Tile
    projected: Access
    initial: tuple[Access, ...]
    vectors: tuple[Access, ...]
    lengths: Access | None
    unpacked: np.dtype | None
    """The type of weights that are no constant, which each task packs for itself."""
    starts_at_zero: bool
    """Whether the first step's products are zero."""
    epilogue: Epilogue

    def panels(self, stage: CellStage) -> int:
        return math.ceil(len(stage.gates) * self.hidden / self.tile.columns)

    def first_weight(self, stage: int) -> int:
        """Among one direction's packed weights."""
        return sum(map(self.panels, self.core.stages[:stage])) * self.tile.columns * self.hidden

    @property
    def weight_count(self) -> int:
        return self.first_weight(len(self.core.stages))

    @property
    def slot_pitch(self) -> int:
        """A sample has a slot for each state, and then for each result of a first stage of two."""
        return round_up(self.hidden, 16)

    @property
    def sample_pitch(self) -> int:
        return staged_pitch(sum(len(stage.formula.results) for stage in self.core.stages) * self.slot_pitch, FLOAT)

    @property
    def product_pitch(self) -> int:
        return staged_pitch(max(map(self.panels, self.core.stages)) * self.tile.columns, FLOAT)

    @property
    def scratch_bytes(self) -> int:
        staged = 0 if self.unpacked is None else self.weight_count
        return (_MOST_SAMPLES * (self.sample_pitch + self.product_pitch) + staged) * F32.itemsize

    def emit(self, code: KernelCode) -> None:
        _Task(self, code).emit()


class _Product(NamedTuple):
    """One stage's GEMM in one step. `slot` is that of the rows which it multiplies, and `depth` may be 0."""

    weights: Pointer
    panels: int
    slot: int
    depth: Value
    is_reversed: Value


class _Task:
    def __init__(self, kernel: RecurrentSteps, code: KernelCode) -> None:
        self._kernel, self._core, self._code = kernel, kernel.core, code
        self._directions = directions = len(kernel.core.backwards)
        self._direction, self._steps = code.task % directions, code.number("steps")
        self._first, end = code.share(code.number("batch"), code.task // directions, code.number("groups"))
        self._count = end - self._first
        self._slots = code.scratch.of(F32)
        self._products = self._slots + _MOST_SAMPLES * kernel.sample_pitch
        self._lengths, self._running = (code.stack(I64, _MOST_SAMPLES) for _ in range(2))
        """`_running` lists the samples that have not reached their ends."""

    def emit(self) -> None:
        kernel, core, code = self._kernel, self._core, self._code
        weights = self._weights()
        self._start()
        for step in code.range(self._steps):
            count = self._list_running(step)
            depth = (step >= int(kernel.starts_at_zero)).choose(kernel.hidden, 0)
            for number, stage in enumerate(core.stages):
                panels, slot = weights + kernel.first_weight(number), core.states if number else 0
                self._multiply(_Product(panels, kernel.panels(stage), slot, depth, (step & 1) > 0), count)
                for place in code.range(count):
                    self._apply(stage, step, place)
            if core.gives_steps:
                for sample in code.range(self._count):
                    self._give(sample, 0, self._time(sample, step), step < self._lengths[sample])
        for offset, state in enumerate(core.last_states):
            for sample in code.range(self._count):
                self._give(sample, state, self._steps * int(core.gives_steps) + offset, self._lengths[sample] > 0)

    def _row(self, sample: Value) -> Value:
        """Of tensors whose rows run over the batch and the directions."""
        return (self._first + sample) * self._directions + self._direction

    def _slot(self, sample: Value, slot: int) -> Pointer:
        return self._slots + sample * self._kernel.sample_pitch + slot * self._kernel.slot_pitch

    def _spans(self, vectors: int = 1) -> Iterator[tuple[Value, Span]]:
        return self._code.spans(self._kernel.hidden, vectors * self._code.isa.lanes)

    def _time(self, sample: Value, step: Value) -> Value:
        if not any(self._core.backwards):
            return step
        length, is_backward = self._lengths[sample], self._direction >= self._core.backwards.index(True)
        return (is_backward & (step < length)).choose(length - 1 - step, step)

    def _weights(self) -> Pointer:
        kernel, code, columns = self._kernel, self._code, self._kernel.tile.columns
        if kernel.unpacked is None:
            return code.pointer("weights", kernel.ukernel.right) + self._direction * kernel.weight_count
        staged = self._products + _MOST_SAMPLES * kernel.product_pitch
        source = code.pointer("weights", kernel.unpacked) + self._direction * code.number("direction_stride")
        for number, stage in enumerate(self._core.stages):
            for column in code.range(kernel.panels(stage) * columns):
                output = (column + stage.gates.start * kernel.hidden).at_most(stage.gates.stop * kernel.hidden - 1)
                start = kernel.first_weight(number)
                target = staged + start + column // columns * (columns * kernel.hidden) + column % columns
                for k in code.range(kernel.hidden):
                    weight = source[output * code.number("output_stride") + k * code.number("depth_stride")]
                    (target + k * columns).store(convert(weight, F32))
        return staged

    def _start(self) -> None:
        kernel, code = self._kernel, self._code
        for sample in code.range(self._count):
            length, row = self._steps, self._row(sample)
            if kernel.lengths:
                given = convert(kernel.lengths.at(code, row, row).load(), I64)
                length = given.at_least(0).at_most(self._steps)
                with code.when(length.compare("!=", given)):
                    code.pointer("status").store(code.value(1, I64))
            (self._lengths + sample).store(length)
            for slot, state in enumerate(kernel.initial):
                for lane, span in self._spans():
                    value = convert(state.load(state.at(code, row, row), lane, span), F32)
                    (self._slot(sample, slot) + lane).store(value, span)

    def _list_running(self, step: Value) -> Value:
        count = Variable(self._code.value(0, I64))
        for sample in self._code.range(self._count):
            (self._running + count.get()).store(sample)
            count.set(count.get() + (step < self._lengths[sample]).choose(1, 0))
        return count.get()

    def _running_row(self, first: Value | int, slot: int, row: Value | int) -> Pointer:
        return self._slot((self._running + first)[row], slot)

    def _multiply(self, product: _Product, count: Value) -> None:
        with self._code.when(count.compare("==", 1)):
            self._multiply_one_row(product)
        with self._code.when(count > 1):
            self._multiply_rows(product, count)

    def _multiply_rows(self, product: _Product, count: Value) -> None:
        kernel, code, tile = self._kernel, self._code, self._kernel.tile
        tiles, size = (count + (tile.rows - 1)) // tile.rows, kernel.hidden * tile.columns
        for turn in code.range(product.panels):
            panel = product.is_reversed.choose(-turn + (product.panels - 1), turn)
            b = Right(product.weights + panel * size, tile.columns)
            for index in code.range(tiles):
                first, end = code.share(count, index, tiles)
                a = Left(partial(self._running_row, first, product.slot), product.depth)
                sums = Sums(self._products + first * kernel.product_pitch + panel * tile.columns, kernel.product_pitch)
                for height in code.cases(end - first, range(2, tile.rows + 1)):
                    kernel.ukernel.multiply(tile._replace(rows=height), a, b, sums)

    def _multiply_one_row(self, product: _Product) -> None:
        """One panel has too few sums to keep the multipliers busy, so several pass together."""
        kernel, code, lanes, columns = self._kernel, self._code, self._code.isa.lanes, self._kernel.tile.columns
        together = min(_CHAINS * lanes // columns, product.panels)
        turns, row = math.ceil(product.panels / together), self._running_row(0, product.slot, 0)
        for turn in code.range(turns):
            first = product.is_reversed.choose(-turn + (turns - 1), turn) * together
            packed = product.weights + first * (kernel.hidden * columns)
            for panels in code.cases(-first + product.panels, [product.panels % together or together, together]):
                starts = range(0, panels * columns, lanes)
                sums = [Variable(code.value(0, F32).spread(lanes)) for _ in starts]
                for k in code.range(product.depth):
                    value = row[k].spread(lanes)
                    for start, total in zip(starts, sums, strict=True):
                        at = packed + k * columns + (start // columns * columns * kernel.hidden + start % columns)
                        total.set(kernel.ukernel.multiply_add(total.get(), value, at.load(Span(lanes))))
                for start, total in zip(starts, sums, strict=True):
                    (self._products + first * columns + start).store(total.get())

    def _apply(self, stage: CellStage, step: Value, place: Value) -> None:
        """The stage's formula, for one of the running samples."""
        kernel, code, states, sample = self._kernel, self._code, self._core.states, self._running[place]
        row, products = self._row(sample), self._products + place * kernel.product_pitch
        projected = kernel.projected.at(code, self._time(sample, step), row)
        vectors = [each.at(code, row, row) for each in kernel.vectors]

        def operand(position: int, lane: Value, span: Span) -> Value:
            source, number = stage.operands[position]
            if source == "vector":
                return convert(kernel.vectors[number].load(vectors[number], lane, span).filled_out(), F32)
            if source == "projected":
                start = projected + number * kernel.hidden
            elif source == "product":
                start = products + stage.gates.index(number) * kernel.hidden
            else:
                start = self._slot(sample, number if source == "state" else states + number)
            return (start + lane).load(span).filled_out()

        for lane, span in self._spans(_CELL_VECTORS):
            results = Rendering(code, stage.formula, partial(operand, lane=lane, span=span)).results()
            for slot, result in enumerate(results, 0 if stage is self._core.stages[-1] else states):
                (self._slot(sample, slot) + lane).store(result.lanes(range(span.width)))

    def _give(self, sample: Value, state: int, time: Value, is_real: Value) -> None:
        """Pass a state through the epilogue, or else zeros."""
        for lane, span in self._spans():
            value = is_real.choose((self._slot(sample, state) + lane).load(span), 0)
            self._kernel.epilogue.along(self._code, time, lane, span).row(self._row(sample), value)


def _weight_types(layer: Layer, isa: Isa) -> dict[str, np.dtype]:
    """By tactic. A few samples wait for the weights, so widening narrow ones in every step pays if it is quick."""
    weights = layer.inputs[1]
    offered = {f"recurrence_f32_{isa.name}": F32}
    if weights.value is None or weights.dtype == F32:
        return offered
    narrow = {f"recurrence_{PRECISION_OF[weights.dtype]}_{isa.name}": weights.dtype}
    return narrow | offered if isa.has("avx2") else offered | narrow


def _packed(kernel: RecurrentSteps, weights: np.ndarray) -> np.ndarray:
    """For each direction, the panels of one stage after another."""
    hidden, parts = kernel.hidden, []
    for stage in kernel.core.stages:
        outputs = weights[:, :, stage.gates.start * hidden : stage.gates.stop * hidden].swapaxes(1, 2)
        parts.append(pack(outputs[:, :, None], hidden, kernel.ukernel, kernel.tile.columns).reshape(len(weights), -1))
    return np.concatenate(parts, axis=1)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    layer, core = placed.layer, placed.layer.core
    assert isinstance(core, Recurrence)
    given, tensors = core.named(placed.inputs), core.named(layer.inputs)
    assert given.projected
    (steps, batch, directions, _), hidden = given.projected.shape, layer.shape[-1]
    arguments: dict[str, Argument] = {"steps": steps, "batch": batch}

    def by_row(name: str, place: Strided | None) -> Access:
        assert place
        return bind(name, place.broadcast(layer.shape[1:]), 0, arguments)

    dtype, zeros = _weight_types(layer, machine.isa)[tactic], tensors.initial[0].root.value
    kernel = RecurrentSteps(
        core,
        hidden,
        _WideningMicrokernel(**vars(replace(FLOAT, right=dtype))),
        FLOAT.tiles(machine.isa)[0],
        bind("projected", given.projected, 1, arguments),
        tuple(by_row(f"initial{number}", place) for number, place in enumerate(given.initial)),
        tuple(by_row(f"vector{number}", place) for number, place in enumerate(given.vectors)),
        by_row("lengths", given.lengths) if core.has_lengths else None,
        given.weights.dtype if given.weights else None,
        zeros is not None and not zeros.any(),
        Epilogue.bound(placed, lambda place: place, 1, arguments),
    )
    if given.weights:
        strides = zip(("direction_stride", "depth_stride", "output_stride"), given.weights.strides, strict=True)
        arguments |= {"weights": given.weights, **dict(strides)}
    else:
        weights, layout = tensors.weights.array, (core.kind, dtype, kernel.tile.columns, len(core.stages))
        arguments["weights"] = machine.weights.packed(weights, layout, lambda: _packed(kernel, weights))
    if core.has_lengths:
        arguments["status"] = allocate((), I64, ())
    per_unit = core.gates * hidden / 2 + sum(formula_cycles(stage.formula) for stage in core.stages)
    cycles = steps * batch * (directions * hidden * per_unit / machine.isa.lanes)
    shares = smallest(batch, divide_up(machine.workers_for(cycles), directions))
    arguments["groups"] = groups = largest(divide_up(batch, _MOST_SAMPLES), shares)
    return [Launch(kernel, arguments, groups * directions, cycles, kernel.scratch_bytes)]


def _needs(layer: Layer) -> Needs:
    weights = None if layer.inputs[1].value is not None else Need()
    return Needs(-1, (Need(-1), weights, *[Need(-1, loose=True)] * (len(layer.inputs) - 2)))


GENERATOR = KernelGenerator(_needs, lambda layer, isa: list(_weight_types(layer, isa)), _launches)
