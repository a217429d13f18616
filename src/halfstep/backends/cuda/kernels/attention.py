"""Attention, whose scores are never stored.

A few keys are held all at once. More are taken in steps, with a running maximum and sum for each query.
"""

import math
from functools import reduce
from typing import NamedTuple

from halfstep.backends.cuda.formulas import Rendering, finish
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.generator import KernelGenerator
from halfstep.backends.cuda.launch import Launch, Machine, divide_up, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, Spread, Value, call, fma, literal, sum_of, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.kinds import Attention, Layer
from halfstep.layers.tensor import F32

_WIDEST = 128  # Deeper heads are taken in pieces.
_LOG2_E = math.log2(math.e)


class _Blocks(NamedTuple):
    queries: int
    keys: int
    """0 to hold them all, so that a softmax needs no running figures."""
    warps: int
    stages: int
    whole_heads: bool = False
    """Whether one program takes all of a head's queries, and so loads its keys and values only once."""
    registers: int | None = None

    @property
    def name(self) -> str:
        suffix = "_heads" * self.whole_heads + f"_r{self.registers}" * bool(self.registers)
        return f"attention_{self.queries}x{self.keys or 'all'}_w{self.warps}s{self.stages}{suffix}"


_NARROW = (
    _Blocks(64, 64, 4, 3),
    _Blocks(64, 64, 4, 2),
    _Blocks(128, 64, 8, 3),
    _Blocks(128, 128, 8, 2),
    _Blocks(128, 64, 4, 4),
    _Blocks(64, 32, 4, 4),
    _Blocks(64, 128, 4, 3),
    _Blocks(32, 64, 2, 3),
)
_ALL_KEYS = (
    _Blocks(64, 0, 4, 1),
    _Blocks(64, 0, 4, 1, whole_heads=True),
    _Blocks(64, 0, 4, 2, whole_heads=True),
    _Blocks(128, 0, 8, 1, registers=128),
    _Blocks(16, 0, 4, 1),
)
_MOST_HELD = 256 * 128  # Elements of the keys and values.
_WIDE = (_Blocks(32, 32, 4, 3), _Blocks(32, 16, 2, 3), _Blocks(64, 32, 4, 3))
_SMALLEST = _Blocks(16, 16, 2, 2)


def _width(size: int) -> int:
    return min(max(power_of_two(size), 16), _WIDEST)


def _choices(layer: Layer, machine: Machine) -> dict[str, _Blocks]:
    dtype = Dot.of(layer.inputs[:3], machine).dtype
    depth, width = _width(layer.inputs[0].shape[-1]), _width(layer.shape[-1])
    length = round_up(layer.inputs[1].shape[-1], 16)
    can_hold = length * max(depth + width, 128) <= _MOST_HELD and layer.inputs[0].shape[-1] <= _WIDEST

    def fits(blocks: _Blocks) -> bool:
        keys = blocks.stages * blocks.keys or length
        held = blocks.queries * (2 * depth + blocks.keys) + keys * (depth + width)
        return blocks.queries < 2 * layer.shape[-2] and held * dtype.itemsize <= machine.hardware.shared_bytes

    menu = _WIDE if dtype == F32 else _ALL_KEYS + _NARROW[:3] if can_hold else _NARROW
    offered = list(filter(fits, menu)) or [_SMALLEST]
    return {each.name: each for each in offered}


class _Keys(NamedTuple):
    """A block of keys and their values. `k` is None if the keys are too deep to hold."""

    walk: Walk
    length: int
    k: Value | None
    v: Value


class _Running(NamedTuple):
    """For each query, over the keys so far: the highest score, and the sums of weights and of weighted values."""

    highest: Value
    sum: Value
    total: Value


class _Attention:
    def __init__(self, placed: PlacedLayer, blocks: _Blocks, machine: Machine) -> None:
        layer = placed.layer
        assert isinstance(layer.core, Attention)
        self._placed, self._core, self._blocks = placed, layer.core, blocks
        self._q, self._k, self._v, *self._operands = filter(None, placed.inputs)
        self._dot = Dot.of(layer.inputs[:3], machine)
        self._source = source = Source("attention", machine, [*placed.places, *self._operands])
        *self._leading, self._queries, self._values = layer.shape
        self._depth, self._keys = self._k.shape[-2:]
        self._axis = axis = len(self._leading)

        width, self._strips = _width(self._values), divide_up(self._queries, blocks.queries)
        shares, panels = 1 if blocks.whole_heads else self._strips, divide_up(self._values, width)
        self._programs = math.prod(self._leading) * shares * panels
        self._head = Walk(source.let(source.program // (shares * panels)), tuple(range(axis)))
        self._strip = source.program // panels % shares
        self._columns = self._walk(source.program % panels * width, width, self._values, ACROSS)
        self._result_shape = blocks.queries, width

    def launch(self) -> Launch:
        blocks = self._blocks
        if blocks.keys:
            self._attend_in_steps()
        else:
            self._attend_to_all()
        return self._source.launch(self._programs, blocks.warps, blocks.stages, blocks.registers)

    def _attend_in_steps(self) -> None:
        source, block = self._source, self._blocks.keys
        self._take_queries(self._strip)
        highest, weight = (source.full(start, F32, (self._blocks.queries, 1)) for start in (-math.inf, 0))
        state = _Running(highest, weight, source.full(0, F32, self._result_shape))
        steps, rest = divmod(self._keys, block)
        short, tail = max(power_of_two(rest), 16), None
        if rest and short < block:  # A short last block is asked for first, so that the loop hides the wait.
            tail = self._fetch(steps * block, short, literal(self._keys))
        elif rest:
            steps += 1
        if steps:
            with source.repeat(steps) as step:
                self._attend(self._fetch(step * block, block, min(steps * block, self._keys)), state)
        if tail:
            self._attend(tail, state)
        self._finish(state.total, state.sum)

    def _attend_to_all(self) -> None:
        """The keys are held in pieces whose lengths are powers of two: 197 as 128, 64 and 16."""
        source, let, pieces, start = self._source, self._source.let, [], 0
        while start < self._keys:
            length = power_of_two(round_up(self._keys - start, 16) + 1) // 2
            end = start + length if start + length <= self._keys else literal(self._keys)
            pieces.append(self._fetch(start, length, end))
            start += length
        with source.repeat(self._strips if self._blocks.whole_heads else 1) as strip:
            self._take_queries(strip if self._blocks.whole_heads else self._strip)
            scores = [self._scores(keys) for keys in pieces]
            base = self._base(let(reduce(_higher, map(_row_highest, scores))))
            weights = [self._power(each, base) for each in scores]
            total = source.full(0, F32, self._result_shape)
            for each, keys in zip(weights, pieces, strict=True):
                total = let(self._dot.multiply_add(self._dot.side(each), keys.v, total))
            self._finish(total, let(sum_of(call("hs.row_sum", each) for each in weights)))

    def _take_queries(self, strip: Value) -> None:
        self._rows = self._walk(strip * self._blocks.queries, self._blocks.queries, self._queries, DOWN)
        self._held_queries = self._load_queries(0) if self._depth <= _WIDEST else None

    def _finish(self, total: Value, weight: Value) -> None:
        """`total` is the weighted sum of the values, and `weight` the sum of the weights."""
        result = total * (1.0 / weight)
        result = self._source.let(where(weight > 0, result, 0.0) if self._core.zero_nan else result)
        finish(self._tile(self._queries, self._values, self._rows, self._columns), self._placed, result)

    def _tile(self, height: int, width: int, rows: Walk, columns: Walk) -> Tile:
        return Tile(self._source, (*self._leading, height, width), (self._head, rows, columns))

    def _walk(self, start: Value | int, block: int, end: Value | int, spread: Spread) -> Walk:
        return block_walk(self._source, start, block, [self._axis + (spread == ACROSS)], end, spread)

    def _side(self, place: Strided, rows: Walk, columns: Walk) -> Value:
        tile = self._tile(place.shape[-2], place.shape[-1], rows, columns)
        return self._source.let(self._dot.side(tile.load_whole(place)))

    def _load_queries(self, start: Value | int) -> Value:
        return self._side(self._q, self._rows, self._walk(start, _width(self._depth), self._depth, ACROSS))

    def _load_keys(self, start: Value | int, keys: Walk) -> Value:
        return self._side(self._k, self._walk(start, _width(self._depth), self._depth, DOWN), keys)

    def _fetch(self, start: Value | int, count: int, end: Value | int) -> _Keys:
        walk = self._walk(start, count, end, ACROSS)
        k = self._load_keys(0, walk) if self._depth <= _WIDEST else None
        return _Keys(walk, count, k, self._side(self._v, self._walk(start, count, end, DOWN), self._columns))

    def _scores(self, keys: _Keys) -> Value:
        source, depth, walk = self._source, _width(self._depth), keys.walk
        dots = source.full(0, F32, (self._blocks.queries, keys.length))
        with source.repeat(divide_up(self._depth, depth)) as piece:
            q = self._held_queries or self._load_queries(piece * depth)
            k = keys.k or self._load_keys(piece * depth, walk)
            source.assign(dots, self._dot.multiply_add(q, k, dots))
        tile = self._tile(self._queries, self._keys, self._rows, walk)
        (scores,) = Rendering(source, self._core.scores, self._operands, tile.load, tile.masks).results(dots)
        return source.let(where(walk.mask, scores, -math.inf)) if walk.mask else scores

    def _base(self, highest: Value) -> Value:
        """Until a row meets a key that is not masked, its weights must come out as 0 and not as NaN."""
        return self._source.let(where(highest.equals(-math.inf), literal(0.0), highest))

    def _power(self, scores: Value, base: Value) -> Value:
        return self._source.let(call("hs.rough_exp2", (scores - base) * _LOG2_E, returns=F32))

    def _attend(self, keys: _Keys, state: _Running) -> None:
        source, dot, scores = self._source, self._dot, self._scores(keys)
        highest = source.let(_higher(state.highest, _row_highest(scores)))
        base = self._base(highest)
        weights, fading = self._power(scores, base), self._power(state.highest, base)
        source.assign(state.highest, highest)
        source.assign(state.sum, fma(state.sum, fading, call("hs.row_sum", weights)))
        source.assign(state.total, dot.multiply_add(dot.side(weights), keys.v, state.total * fading))


def _higher(a: Value, b: Value) -> Value:
    return call("tl.maximum", a, b)


def _row_highest(scores: Value) -> Value:
    return call("tl.max", scores, 1, keep_dims=True)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    return [_Attention(placed, _choices(placed.layer, machine)[tactic], machine).launch()]


GENERATOR = KernelGenerator(
    lambda layer: Needs(-1, (Need(),) * len(layer.inputs)), lambda *given: list(_choices(*given)), _launches
)
