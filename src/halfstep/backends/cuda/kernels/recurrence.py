"""The steps of a recurrent layer. A program takes one direction of one sample, or of a block of them, through all.

The states pass between a program's threads in global memory. It has two copies of each: a step reads one and writes
the other, so one barrier after each stage is enough.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cuda.formulas import Rendering, finish
from halfstep.backends.cuda.kernels.generator import KernelGenerator
from halfstep.backends.cuda.launch import Launch, Machine, Status, packed, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, InputPrecision, Value, all_of, call, fma, literal, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided, allocate
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.ir.sizes.terms import hint_of
from halfstep.layers.cells import CellOperand, CellStage
from halfstep.layers.kinds import Layer, Recurrence
from halfstep.layers.tensor import F32, I32

_BATCH, _DIRECTION, _UNIT = 1, 2, 3
_WAVES_OF_SINGLES = 2  # A block of samples takes about as long as so many single ones, one after another.
_LEAST_BLOCK = 16  # Of a dot product.


class _Blocks(NamedTuple):
    samples: int
    units: int
    depth: int
    warps: int

    @property
    def name(self) -> str:
        return f"recurrence_{self.samples}x{self.units}"


_SINGLE, _MANY = _Blocks(1, 128, 32, 8), _Blocks(16, 64, 16, 4)


def _are_few(layer: Layer, machine: Machine) -> Any:
    return layer.shape[_BATCH] * layer.shape[_DIRECTION] <= _WAVES_OF_SINGLES * machine.hardware.sm_count


def _choices(layer: Layer, machine: Machine) -> dict[str, _Blocks]:
    offered = [_SINGLE, _MANY] if hint_of(_are_few(layer, machine)) else [_MANY, _SINGLE]
    return {each.name: each for each in offered if each.samples <= hint_of(layer.shape[_BATCH])}


def _ranges(layer: Layer, tuned: _Blocks | None, machine: Machine) -> list[tuple[Any, _Blocks]]:
    return [] if is_fixed(layer.shape[_BATCH]) else [(_are_few(layer, machine), _SINGLE), (True, _MANY)]


class _Step(NamedTuple):
    """`old` and `new` are the first slots of the two copies. The others have a value for each sample."""

    old: Value
    new: Value
    time: Value
    is_running: Value | None


class _Recurrence:
    """Its tiles have the layer's axes. Along the first lie the steps, or else the slots of the states."""

    def __init__(self, placed: PlacedLayer, blocks: _Blocks, machine: Machine) -> None:
        layer = placed.layer
        assert isinstance(layer.core, Recurrence)
        self._placed, self._core, self._blocks = placed, layer.core, blocks
        self._given = given = layer.core.named([*placed.inputs[:1], _weights(placed), *filter(None, placed.inputs[2:])])
        assert given.projected and given.weights
        self._projected, self._weights = given.projected, given.weights
        _, batch, directions, self._hidden = layer.shape
        self._slot_count = sum(len(stage.formula.results) for stage in layer.core.stages)
        self._slots = allocate((2 * self._slot_count, *layer.shape[1:]), F32, (0, 1, 2, 3))
        self._source = source = Source("recurrence", machine, [*placed.places, self._weights, self._slots])
        self._width, self._depth = (
            min(most, max(power_of_two(self._hidden), _LEAST_BLOCK)) for most in (blocks.units, blocks.depth)
        )
        self._programs = divide_up(batch, blocks.samples) * directions
        self._direction = Walk(source.let(source.program % directions), (_DIRECTION,))
        first = source.program // directions * blocks.samples
        if blocks.samples == 1:
            self._samples = Walk(source.let(first), (_BATCH,))
        else:
            self._samples = block_walk(source, first, blocks.samples, [_BATCH], batch, DOWN)
        self._steps = source.count(self._projected.shape[0])
        self._lengths = self._checked_lengths(given.lengths) if given.lengths else None

    def launch(self) -> Launch:
        source, core = self._source, self._core
        for units in self._units():
            for slot, initial in enumerate(self._given.initial):
                assert initial
                self._slot(literal(slot), units).store(self._slots, self._load(initial, units))
        source.run("tl.debug_barrier")
        with source.loop(self._steps) as counter:
            step = self._step(counter)
            for stage in core.stages:
                for units in self._units():
                    self._apply(stage, step, units)
                source.run("tl.debug_barrier")
        for units in self._units() if core.last_states else ():
            for place, state in enumerate(core.last_states):
                value = self._slot(self._steps % 2 * self._slot_count + state, units).load_whole(self._slots)
                time = self._steps + place if core.gives_steps else literal(place)
                self._give(time, units, value, self._lengths and self._lengths > 0)
        return source.launch(self._programs, self._blocks.warps)

    def _checked_lengths(self, place: Strided) -> Value:
        """A length outside the sequence counts as 0, and sets the layer's status."""
        source = self._source
        given = Tile(source, place.shape, (self._samples._replace(axes=(0,)),)).load_whole(place)
        is_inside = source.let((given >= 0) & (given <= self._steps))
        status = source.pointer(Strided(Status(I32, 1), 0, (), ()))
        source.store(status + self._samples.position * 0, literal(1), ~is_inside)
        return source.let(source.index(where(is_inside, given, 0)))

    def _step(self, counter: Value) -> _Step:
        let, backwards, time = self._source.let, self._core.backwards, counter
        is_running = self._lengths and let(counter < self._lengths)
        if any(backwards):
            is_backward = all_of([is_running, self._direction.position >= backwards.index(True)])
            time = let(where(is_backward, (self._lengths or self._steps) - 1 - counter, counter))
        old = let(counter % 2 * self._slot_count)
        return _Step(old, let(self._slot_count - old), time, is_running)

    def _units(self) -> Iterator[Walk]:
        """A loop over blocks of the hidden units."""
        with self._source.repeat(divide_up(self._hidden, self._width)) as block:
            yield block_walk(self._source, block * self._width, self._width, [_UNIT], self._hidden, ACROSS)

    def _tile(self, shape: Shape, first: Value, units: Walk) -> Tile:
        return Tile(self._source, shape, (Walk(first, (0,)), self._samples, self._direction, units))

    def _slot(self, slot: Value, units: Walk) -> Tile:
        return self._tile(self._slots.shape, slot, units)

    def _load(self, place: Strided, units: Walk) -> Value:
        """Of an initial state or a vector."""
        return self._source.let(self._slot(literal(0), units).load_whole(place).converted(F32))

    def _products(self, stage: CellStage, slot: Value, units: Walk) -> dict[int, Value]:
        """By gate, in FP32 arithmetic whatever the weights' type."""
        source, depth, is_single = self._source, self._depth, self._blocks.samples == 1
        shape = (depth if is_single else self._blocks.samples, self._width)
        totals = {gate: source.full(0, F32, shape) for gate in stage.gates}
        with source.repeat(divide_up(self._hidden, depth)) as block:
            inputs = block_walk(source, block * depth, depth, [_UNIT], self._hidden, DOWN if is_single else ACROSS)
            state = self._slot(slot, inputs).load_whole(self._slots)
            rows = block_walk(source, block * depth, depth, [1], self._hidden, DOWN)
            tile = Tile(
                source, self._weights.shape, (self._direction._replace(axes=(0,)), rows, units._replace(axes=(2,)))
            )
            for gate, total in totals.items():
                weights = tile.load_whole(self._weights, gate * self._hidden * self._weights.strides[2]).converted(F32)
                if is_single:
                    source.assign(total, fma(call("tl.broadcast_to", state, shape), weights, total))
                else:
                    source.assign(total, call("tl.dot", state, weights, total, input_precision=InputPrecision.IEEE))
        if not is_single:
            return totals
        return {gate: source.let(call("tl.sum", total, 0, keep_dims=True)) for gate, total in totals.items()}

    def _apply(self, stage: CellStage, step: _Step, units: Walk) -> None:
        source, core = self._source, self._core
        products = self._products(stage, step.old if stage is core.stages[0] else step.new + core.states, units)

        def read(operand: CellOperand) -> Value:
            origin, number = operand
            if origin == "product":
                return products[number]
            if origin == "vector":
                vector = self._given.vectors[number]
                assert vector
                return self._load(vector, units)
            if origin == "projected":
                shift = number * self._hidden * self._projected.strides[_UNIT]
                return self._tile(self._projected.shape, step.time, units).load_whole(self._projected, shift)
            first = step.old if origin == "state" else step.new + core.states
            return self._slot(first + number, units).load_whole(self._slots)

        rendering = Rendering(
            source, stage.formula, [self._slots] * len(stage.operands), self._slot(step.old, units).load, []
        )
        for position, each in enumerate(stage.formula.steps):
            if each.op == "load":
                rendering.values[position] = read(stage.operands[int(each.number)])
        results, is_last = rendering.results(), stage is core.stages[-1]
        for slot, result in enumerate(results):
            if is_last and step.is_running:
                result = source.let(where(step.is_running, result, read(CellOperand("state", slot))))
            self._slot(step.new + (slot if is_last else core.states + slot), units).store(self._slots, result)
        if is_last and core.gives_steps:
            self._give(step.time, units, results[0], step.is_running)

    def _give(self, time: Value, units: Walk, state: Value, is_real: Value | None) -> None:
        """Pass a state through the epilogue, or else zeros."""
        value = self._source.let(where(is_real, state, 0.0)) if is_real else state
        finish(self._tile(self._placed.layer.shape, time, units), self._placed, value)


def _weights(placed: PlacedLayer) -> Strided:
    if place := placed.inputs[1]:
        return place
    array = placed.layer.inputs[1].array
    return packed(array, "recurrence", array.shape, array.dtype, lambda: np.ascontiguousarray(array))


def _needs(layer: Layer) -> Needs:
    weights = None if layer.inputs[1].value is not None else Need(-1)
    return Needs(-1, (Need(-1), weights, *[Need()] * (len(layer.inputs) - 2)))


GENERATOR = KernelGenerator(_needs, _choices, lambda *given: [_Recurrence(*given).launch()], _ranges)
