"""Depthwise convolution and pooling in which a thread makes a strip of neighbouring outputs for a few channels.

Each input is then loaded and converted once for all the outputs that read it. Bytes are stacked four to a word along
the first spatial axis, so that one instruction takes four taps.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cuda.formulas import COMBINERS, Rendering, outputs_of
from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.launch import Launch, Machine, packed
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, digits
from halfstep.backends.cuda.values import ACROSS, DOWN, U32, Address, Mask, Value, all_of, arange, call, cast, fma
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.ir.sizes.terms import hint_of, same
from halfstep.layers.kinds import Depthwise, Layer, Pool, Window, identity_for
from halfstep.layers.tensor import BYTES, F32, I8, I16, I32

_THREADS = 128
_STACK = 4
_LONGEST_SIDE = 8
_MOST_STATEMENTS = 900  # Longer kernels compile slowly, and outgrow the instruction cache.
_SUMS_HELD = (8, 16, 32, 64)
"""One strip is offered for each of these numbers of sums in a thread's registers."""
_BUSY_THREADS = 384  # For each SM.

Spot = tuple[int, ...]
"""A position along each spatial axis, within a strip or the inputs that it reads."""
_Taps = tuple[int | None, ...]


class Strip(NamedTuple):
    sides: Shape
    """Its outputs along each spatial axis."""
    channels: int

    @property
    def name(self) -> str:
        return f"strip_{'x'.join(map(str, self.sides))}_c{self.channels}"

    @property
    def sums(self) -> int:
        return math.prod(self.sides) * self.channels

    def counts(self, shape: Shape) -> list[int]:
        """How many strips a layer has along its batch, its spatial axes and its channels."""
        return [shape[0], *map(divide_up, shape[2:], self.sides), shape[1] // self.channels]

    def keeps_busy(self, shape: Shape, machine: Machine) -> Any:
        return math.prod(self.counts(shape)) >= _BUSY_THREADS * machine.hardware.sm_count


def can_be_in_strips(layer: Layer) -> bool:
    has_wide_weights = any(each.dtype == I16 for each in layer.inputs)
    return is_fixed(layer.shape[1]) and len(layer.shape) <= 4 and not has_wide_weights


def strips_for(layer: Layer) -> list[Strip]:
    """The strips that take the fewest instructions for their registers, the largest first."""
    core, x = layer.core, layer.inputs[0]
    assert isinstance(core, Depthwise | Pool)
    if not can_be_in_strips(layer):
        return []
    shape, widths = tuple(map(hint_of, layer.shape)), (_STACK,) if x.dtype in BYTES else (2, 4)
    sides = product(*(range(1, min(size, _LONGEST_SIDE) + 1) for size in shape[2:]))
    strips = [Strip(each, width) for each in sides for width in widths if shape[1] % width == 0]
    work = {each: _work(each, core.window, _stacks_bytes(layer)) for each in strips}

    def cost(strip: Strip) -> float:
        loads, weight_loads, products = work[strip]
        each_channel = products + loads + (6 + len(layer.epilogue.steps)) * math.prod(strip.sides)
        return math.prod(strip.counts(shape)) * (each_channel * strip.channels + 4 * (loads + weight_loads) + 60)

    short = [each for each in strips if sum(work[each]) <= _MOST_STATEMENTS]
    best = (min((each for each in short if each.sums <= most), key=cost, default=None) for most in _SUMS_HELD[::-1])
    return list(dict.fromkeys(filter(None, best)))


def _stacks_bytes(layer: Layer) -> bool:
    return isinstance(layer.core, Depthwise) and all(each.dtype == I8 for each in layer.inputs)


def _reach(window: Window, axis: int, side: int) -> list[int]:
    """The inputs that a strip reads along an axis, counted from its first."""
    stride, dilation = window.strides[axis], window.dilations[axis]
    return sorted({output * stride + tap * dilation for output in range(side) for tap in range(window.kernel[axis])})


def _groups(window: Window, side: int, is_stacked: bool) -> list[list[int]]:
    """The inputs along the first axis, as they are multiplied together."""
    rows, size = _reach(window, 0, side), _STACK if is_stacked else 1
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _tap(window: Window, axis: int, output: int, position: int) -> int | None:
    """The tap by which one of a strip's outputs reads one of its inputs, if it does."""
    tap, rest = divmod(position - output * window.strides[axis], window.dilations[axis])
    return tap if not rest and 0 <= tap < window.kernel[axis] else None


def _readers(window: Window, side: int, rows: Sequence[int]) -> dict[int, _Taps]:
    """The outputs along the first axis that read a group of inputs, each with its taps."""
    taps = {output: tuple(_tap(window, 0, output, row) for row in rows) for output in range(side)}
    return {output: each for output, each in taps.items() if set(each) != {None}}


def _work(strip: Strip, window: Window, is_stacked: bool) -> tuple[int, int, int]:
    """A thread's loads of inputs and of weights, and its multiplications for one channel."""
    side, across = strip.sides[0], math.prod(window.kernel[1:])
    taps = [each for rows in _groups(window, side, is_stacked) for each in _readers(window, side, rows).values()]
    loads = math.prod(len(_reach(window, axis, each)) for axis, each in enumerate(strip.sides))
    return loads, len(set(taps)) * across, len(taps) * across * math.prod(strip.sides[1:])


def strips_launch(placed: PlacedLayer, strip: Strip, machine: Machine) -> Launch:
    layer, counts = placed.layer, strip.counts(placed.layer.shape)
    source = Source(layer.core.kind, machine, [*placed.places, taps_of(placed).corner])
    number, count = source.let((source.program * _THREADS + arange(_THREADS))[DOWN]), source.count(math.prod(counts))
    # Threads past the end repeat the last strip, which spares every load a mask.
    last = source.let(call("tl.minimum", number, count - 1))
    sample, *strips, group = (source.let(each + last * 0) for each in digits(source, last, counts))
    samples = Walk(sample, (0,), source.let(number < count))
    channels = Walk(source.let(group * strip.channels + arange(strip.channels)[ACROSS]), (1,))
    corner = [source.let(each * side) for each, side in zip(strips, strip.sides, strict=True)]
    sums = StripSums(source, placed, strip.sides, sample, corner, channels).totals((_THREADS, strip.channels))

    shared: dict[Strided, Value] = {}
    for spot, total in sums.items():
        walks = []
        for axis, (first, at, side) in enumerate(zip(corner, spot, strip.sides, strict=True), 2):
            size, position = layer.shape[axis], source.let(first + at)
            is_within = not at or same(size % side, 0) or (is_fixed(size) and at < size % side)
            walks.append(Walk(position, (axis,), None if is_within else source.let(position < source.size(size))))
        tile = Tile(source, layer.shape, (samples, *walks, channels))
        rendering = Rendering(source, layer.epilogue, placed.operands, partial(_operand, tile, shared), tile.masks)
        for place, value in zip(outputs_of(placed), rendering.results(total), strict=True):
            tile.store(place, value)
    return source.launch(divide_up(math.prod(counts), _THREADS))


def _operand(tile: Tile, shared: dict[Strided, Value], place: Strided) -> Value:
    """One that is the same for all of a strip's outputs is loaded once."""
    if place not in shared or not all(same(stride, 0) for stride in tile.arranged(place).strides[2:]):
        shared[place] = tile.load(place)
    return shared[place]


def taps_of(placed: PlacedLayer) -> Taps:
    assert isinstance(placed.layer.core, Depthwise | Pool) and placed.inputs[0]
    return Taps(placed.inputs[0], placed.layer.core.window, placed.layer.shape[2:])


class StripSums:
    """The cores of a block of strips, each of which is at a sample and the coordinates of its first output."""

    def __init__(
        self, source: Source, placed: PlacedLayer, sides: Shape, sample: Value, corner: Sequence[Value], channels: Walk
    ) -> None:
        core = placed.layer.core
        assert isinstance(core, Depthwise | Pool)
        self._source, self._layer, self._core, self._taps = source, placed.layer, core, taps_of(placed)
        self._sides, self._corner, self._channels = sides, corner, channels
        self._x, self._window, self._is_stacked = self._taps.x, core.window, _stacks_bytes(placed.layer)
        self._fill = core.fill if isinstance(core, Pool) else core.zero_point
        self._dtype = I32 if self._x.dtype in BYTES else F32
        walks = Walk(sample, (0,)), *(Walk(each, (axis,)) for axis, each in enumerate(corner, 2)), channels
        self._origin = source.let(Tile(source, placed.layer.shape, walks).address(self._taps.corner, whole=True))
        self._first_weights: dict[tuple, Address] = {}
        self._weights: dict[tuple, Value] = {}
        self._insides: dict[tuple[int, int], Mask] = {}

    def totals(self, block: tuple[int, int]) -> dict[Spot, Value]:
        window, sides = self._window, self._sides
        totals = dict.fromkeys(product(*map(range, sides)), self._start(block))
        for rows, columns, value in self._inputs():
            for others in product(*map(range, sides[1:])):
                pairs = enumerate(zip(others, columns, strict=True), 1)
                if None not in (across := tuple(_tap(window, axis, *each) for axis, each in pairs)):
                    for row, taps in _readers(window, sides[0], rows).items():
                        totals[row, *others] = self._source.let(self._added(totals[row, *others], value, taps, across))
        return totals

    def _added(self, total: Value, value: Value, taps: _Taps, across: _Taps) -> Value:
        if isinstance(self._core, Pool):
            return COMBINERS[self._core.op](total, value)
        weight = self._weight(taps, across)
        return call("hs.dot_bytes", value, weight, total) if self._is_stacked else fma(value, weight, total)

    def _start(self, block: tuple[int, int]) -> Value:
        source, core = self._source, self._core
        if isinstance(core, Depthwise) and (zero := core.zero_point):
            array = self._layer.inputs[1].array
            taps = tuple(range(1, array.ndim))
            sums = packed(array, ("sums", zero), array.shape[:1], I32, lambda: array.sum(taps, I32) * I32.type(-zero))
            return source.load(source.pointer(sums) + self._channels.position, self._channels.mask)
        return source.full(identity_for(core.op, self._dtype) if isinstance(core, Pool) else 0, self._dtype, block)

    def _inputs(self) -> Iterator[tuple[list[int], Spot, Value]]:
        """Each group of inputs along the first axis, at each position along the others."""
        source, window, sides = self._source, self._window, self._sides
        others = [_reach(window, axis, side) for axis, side in enumerate(sides) if axis]
        for rows, columns in product(_groups(window, sides[0], self._is_stacked), product(*others)):
            spots = [(row, *columns) for row in rows]
            if not self._fill and isinstance(self._core, Depthwise) and all(map(self._is_outside, spots)):
                continue
            values = [*map(self._load, spots)]
            if self._is_stacked:
                yield rows, columns, source.let(call("hs.stacked_bytes", *(values * _STACK)[:_STACK], returns=I32))
            else:
                yield rows, columns, source.let(values[0].converted(self._dtype))

    def _load(self, spot: Spot) -> Value:
        shift = sum(at * step for at, step in zip(spot, self._x.strides[2:], strict=True))
        mask = all_of([*(self._inside(axis, at) for axis, at in enumerate(spot)), self._channels.mask])
        return self._source.load(self._origin + self._source.size(shift), mask, self._fill)

    def _span(self, axis: int, position: int) -> tuple[int, int, int]:
        """The least and the greatest coordinate that one of a strip's inputs has in any strip, and the axis's size."""
        first, side = position - self._window.pads[axis][0], self._sides[axis]
        last_corner = (divide_up(self._taps.outputs[axis], side) - 1) * side
        return first, first + last_corner * self._window.strides[axis], self._x.shape[2 + axis]

    def _is_outside(self, spot: Spot) -> bool:
        spans = (self._span(axis, at) for axis, at in enumerate(spot))
        return any(is_fixed(low, high, size) and (high < 0 or low >= size) for low, high, size in spans)

    def _inside(self, axis: int, position: int) -> Mask:
        """As unsigned numbers, negative coordinates are too large."""
        source, (low, high, size) = self._source, self._span(axis, position)
        if is_fixed(low, high, size) and low >= 0 and high < size:
            return None
        if (axis, position) not in self._insides:
            coordinate = cast(self._corner[axis] * self._window.strides[axis] + source.size(low), I32)
            self._insides[axis, position] = source.let(coordinate.to(U32) < source.size(size))
        return self._insides[axis, position]

    def _weight(self, taps: _Taps, across: _Taps) -> Value:
        """For each channel, a float or a word of bytes, which are zero where a row has no tap."""
        source, array, channels = self._source, self._layer.inputs[1].array, self._channels
        if taps not in self._first_weights:
            shape, dtype = (math.prod(array.shape[3:]), len(array)), I32 if self._is_stacked else F32
            place = packed(array, ("strips", taps), shape, dtype, partial(_packed_taps, array, taps))
            self._first_weights[taps] = source.let(source.pointer(place) + channels.position)
        if (taps, across) not in self._weights:
            address = self._first_weights[taps] + sum(filter(None, across)) * len(array)
            self._weights[taps, across] = source.load(address, channels.mask, 0)
        return self._weights[taps, across]


def _packed_taps(array: np.ndarray, taps: _Taps) -> np.ndarray:
    """As [taps along the second axis, channels]."""
    weights = array.reshape(len(array), array.shape[2], -1).transpose(2, 0, 1)
    if array.dtype != I8:
        return weights[..., taps[0]].astype(F32)
    words = np.zeros((*weights.shape[:2], _STACK), I8)
    for at, tap in enumerate(taps):
        words[..., at] = 0 if tap is None else weights[..., tap]
    return words.view(I32)
