"""Attention in one pass over the keys, with a running maximum and sum for each query. Scores are never stored."""

import math
from typing import NamedTuple

from halfstep.backends.cuda.formulas import Rendering, finish
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.planner import Planner
from halfstep.backends.cuda.launch import Launch, Machine, divide_up, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.kinds import Attention, Layer
from halfstep.layers.tensor import F32

_WIDEST = 128  # Deeper heads are taken in pieces.
_LOG2_E = math.log2(math.e)


class _Blocks(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


_NARROW = (
    _Blocks(64, 64, 4, 3),
    _Blocks(64, 64, 4, 4),
    _Blocks(128, 64, 8, 3),
    _Blocks(128, 64, 8, 4),
    _Blocks(128, 64, 4, 4),
    _Blocks(64, 32, 4, 4),
    _Blocks(128, 32, 4, 4),
    _Blocks(64, 128, 4, 3),
    _Blocks(32, 64, 2, 3),
)
_WIDE = (_Blocks(32, 32, 4, 3), _Blocks(32, 16, 2, 3), _Blocks(64, 32, 4, 3))
_SMALLEST = _Blocks(16, 16, 2, 2)


def _width(size: int) -> int:
    return min(max(power_of_two(size), 16), _WIDEST)


def _choices(layer: Layer, machine: Machine) -> dict[str, _Blocks]:
    dtype = Dot.of(layer.inputs[:3], machine).dtype
    depth, width = _width(layer.inputs[0].shape[-1]), _width(layer.shape[-1])

    def fits(blocks: _Blocks) -> bool:
        held = blocks.queries * (2 * depth + blocks.keys) + blocks.stages * blocks.keys * (depth + width)
        return blocks.queries < 2 * layer.shape[-2] and held * dtype.itemsize <= machine.hardware.shared_bytes

    offered = list(filter(fits, _WIDE if dtype == F32 else _NARROW)) or [_SMALLEST]
    return {"attention_{}x{}_w{}s{}".format(*each): each for each in offered}


class _Keys(NamedTuple):
    """A block of keys and their values. `k` is empty if the keys are too deep to hold."""

    walk: Walk
    length: int
    k: str
    v: str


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

        width = _width(self._values)
        strips, panels = divide_up(self._queries, blocks.queries), divide_up(self._values, width)
        self._programs = math.prod(self._leading) * strips * panels
        self._head = Walk(source.let(f"{source.program} // {strips * panels}"), tuple(range(axis)))
        first_row = f"{source.program} // {panels} % {strips} * {blocks.queries}"
        self._rows = block_walk(source, first_row, blocks.queries, [axis], self._queries, "[:, None]")
        first_column = f"{source.program} % {panels} * {width}"
        self._columns = block_walk(source, first_column, width, [axis + 1], self._values, "[None, :]")
        self._highest = source.full(-math.inf, F32, (blocks.queries, 1))
        self._sum = source.full(0, F32, (blocks.queries, 1))
        self._total = source.full(0, F32, (blocks.queries, width))
        self._held_queries = self._load_queries("0") if self._depth <= _WIDEST else ""

    def launch(self) -> Launch:
        source, block = self._source, self._blocks.keys
        steps, rest = divmod(self._keys, block)
        short, tail = max(power_of_two(rest), 16), None
        if rest and short < block:  # A short last block is asked for first, so that the loop hides the wait.
            tail = self._fetch(str(steps * block), short, str(self._keys))
        elif rest:
            steps += 1
        if steps:
            with source.repeat(steps) as step:
                self._attend(self._fetch(f"{step} * {block}", block, min(steps * block, self._keys)))
        if tail:
            self._attend(tail)
        result = f"{self._total} * (1.0 / {self._sum})"
        result = source.let(f"tl.where({self._sum} > 0, {result}, 0.0)" if self._core.zero_nan else result)
        finish(self._tile(self._queries, self._values, self._rows, self._columns), self._placed, result)
        return source.launch(self._programs, self._blocks.warps, self._blocks.stages)

    def _tile(self, height: int, width: int, rows: Walk, columns: Walk) -> Tile:
        return Tile(self._source, (*self._leading, height, width), (self._head, rows, columns))

    def _walk(self, start: str, block: int, end: str | int, across: bool) -> Walk:
        spread = "[None, :]" if across else "[:, None]"
        return block_walk(self._source, start, block, [self._axis + across], end, spread)

    def _side(self, place: Strided, rows: Walk, columns: Walk) -> str:
        tile = self._tile(place.shape[-2], place.shape[-1], rows, columns)
        return self._source.let(self._dot.side(tile.load_whole(place), place.dtype))

    def _load_queries(self, start: str) -> str:
        return self._side(self._q, self._rows, self._walk(start, _width(self._depth), self._depth, across=True))

    def _load_keys(self, start: str, keys: Walk) -> str:
        return self._side(self._k, self._walk(start, _width(self._depth), self._depth, across=False), keys)

    def _fetch(self, start: str, count: int, end: str | int) -> _Keys:
        walk = self._walk(start, count, end, across=True)
        k = self._load_keys("0", walk) if self._held_queries else ""
        return _Keys(walk, count, k, self._side(self._v, self._walk(start, count, end, across=False), self._columns))

    def _scores(self, keys: _Keys) -> str:
        source, depth, walk = self._source, _width(self._depth), keys.walk
        products = source.full(0, F32, (self._blocks.queries, keys.length))
        with source.repeat(divide_up(self._depth, depth)) as piece:
            q = self._held_queries or self._load_queries(f"{piece} * {depth}")
            k = keys.k or self._load_keys(f"{piece} * {depth}", walk)
            source.line(f"{products} = {self._dot.product(q, k, products)}")
        tile = self._tile(self._queries, self._keys, self._rows, walk)
        (scores,) = Rendering(source, self._core.scores, self._operands, tile.load).results(products)
        return source.let(f'tl.where({walk.mask}, {scores}, float("-inf"))') if walk.mask else scores

    def _attend(self, keys: _Keys) -> None:
        let, line, scores, v = self._source.let, self._source.line, self._scores(keys), keys.v
        highest = let(f"tl.maximum({self._highest}, tl.max({scores}, 1, keep_dims=True))")
        # Until a row meets a key that is not masked, its weights must come out as 0 and not as NaN.
        base = let(f'tl.where({highest} == float("-inf"), 0.0, {highest})')
        weights, fading = (let(f"hs.rough_exp2(({each} - {base}) * {_LOG2_E})") for each in (scores, self._highest))
        line(f"{self._highest} = {highest}")
        line(f"{self._sum} = tl.fma({self._sum}, {fading}, hs.row_sum({weights}))")
        line(f"{self._total} = {self._dot.product(self._dot.side(weights, F32), v, f'{self._total} * {fading}')}")


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    return [_Attention(placed, _choices(placed.layer, machine)[tactic], machine).launch()]


PLANNER = Planner(
    lambda layer: Needs(-1, (Need(),) * len(layer.inputs)), lambda *given: list(_choices(*given)), _launches
)
