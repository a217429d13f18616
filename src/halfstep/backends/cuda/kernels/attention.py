"""Attention, whose scores are never stored.

A few keys are held all at once. More are taken in steps, with a running maximum and sum for each query.
Where a few queries meet many keys, programs share the keys out, and a second kernel joins their figures.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from halfstep.backends.cuda.formula_facts import FormulaFacts
from halfstep.backends.cuda.formulas import Rendering, finish
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.generator import KernelGenerator, is_near_hint
from halfstep.backends.cuda.launch import Launch, Machine, common_factor, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, Spread, Value, call, fma, literal, sum_of, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Buffer, Strided, allocate
from halfstep.ir.sizes.arithmetic import always, divide_up, is_fixed, round_up, smallest
from halfstep.ir.sizes.terms import hint_of, is_one, same
from halfstep.layers.kinds import Attention, Layer
from halfstep.layers.tensor import F32, Tensor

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
    most_keys: int = 0
    """How many it has room for, if it holds them all and their number is a term."""
    is_aligned: bool = False
    """Whether that term is a multiple of `_ALIGNED_KEYS`, so that the rows of a mask can be loaded as vectors."""
    is_grouped: bool = False
    """Whether the heads that share keys and values count as queries of one head."""
    splits: int = 1
    """So many programs share the keys."""

    @property
    def name(self) -> str:
        suffix = (
            "_heads" * self.whole_heads + f"_r{self.registers}" * bool(self.registers) + "_aligned" * self.is_aligned
        )
        suffix += "_grouped" * self.is_grouped + f"_split{self.splits}" * (self.splits > 1)
        keys = self.keys or f"all{self.most_keys or ''}"
        return f"attention_{self.queries}x{keys}_w{self.warps}s{self.stages}{suffix}"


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
    _Blocks(64, 0, 4, 1, whole_heads=True, registers=168),  # Three programs then share an SM.
    _Blocks(64, 0, 4, 2, whole_heads=True),
    _Blocks(128, 0, 8, 1, registers=128),
    _Blocks(16, 0, 4, 1),
)
_MOST_HELD = 256 * 128  # Elements of the keys and values.
_WIDE = (_Blocks(32, 32, 4, 3), _Blocks(32, 16, 2, 3), _Blocks(64, 32, 4, 3))
_SMALLEST = _Blocks(16, 16, 2, 2)
_FEW_QUERIES, _FEW_WIDE_QUERIES = _Blocks(16, 64, 4, 2), _Blocks(16, 32, 2, 3)
_FEW_KEYS = (64, 128)
_MOST_STAGES_IF_FREE = 2  # With more, a loop over keys whose length is a term took up to 40% longer.
_ALIGNED_KEYS = 8
_DECODING, _SPLIT = _Blocks(16, 128, 4, 2), _Blocks(16, 64, 4, 2)
_MOST_KEYS_UNSPLIT = 256
_MOST_SPLITS = 32


def _width(size: int) -> int:
    return min(max(power_of_two(size), 16), _WIDEST)


def _can_hold(layer: Layer, length: int) -> bool:
    depth, values = layer.inputs[0].shape[-1], layer.shape[-1]
    return length * max(_width(depth) + _width(values), 128) <= _MOST_HELD and always(depth <= _WIDEST)


def _fits(blocks: _Blocks, layer: Layer, length: int, machine: Machine) -> bool:
    depth, width = _width(layer.inputs[0].shape[-1]), _width(layer.shape[-1])
    held = blocks.queries * (2 * depth + blocks.keys) + (blocks.stages * blocks.keys or length) * (depth + width)
    return held * Dot.of(layer.inputs[:3], machine).dtype.itemsize <= machine.hardware.shared_bytes


def _group(layer: Layer) -> int:
    """How many heads along the last leading axis share their keys and values."""
    heads = layer.shape[-3] if len(layer.shape) > 2 else 1
    return heads if is_fixed(heads) and all(_is_repeated(each, -3) for each in layer.inputs[1:3]) else 1


def _is_repeated(tensor: Tensor, axis: int) -> bool:
    """Whether its values are seen to be the same all along an axis, which is counted from the end."""
    if -axis > len(tensor.shape) or is_one(tensor.shape[axis]):
        return True
    if tensor.source is None or tensor.view is None or tensor.view.op == "reshape":
        return False
    is_moved = tensor.view.op == "transpose"
    return _is_repeated(tensor.source, tensor.view.detail[axis] - len(tensor.shape) if is_moved else axis)


def _for_decoding(layer: Layer, machine: Machine) -> list[tuple[Any, _Blocks]]:
    """The blocks for a few queries against a cache, each with its condition."""
    (*leading, queries, _), keys, group = layer.shape, layer.inputs[1].shape[-1], _group(layer)
    if same(queries, keys):
        return []
    is_wide, sm_count = Dot.of(layer.inputs[:3], machine).dtype == F32, machine.hardware.sm_count
    heads = math.prod(leading) // group * divide_up(group, _SPLIT.queries)
    are_few = queries * min(group, _SPLIT.queries) <= _SPLIT.queries
    splits = min(power_of_two(sm_count // max(common_factor(heads), 1) + 1) // 2, _MOST_SPLITS)
    ranges: list[tuple[Any, _Blocks]] = []
    if splits > 1:
        is_long = (keys > _MOST_KEYS_UNSPLIT) & (2 * heads <= sm_count)
        ranges.append((are_few & is_long, (_FEW_WIDE_QUERIES if is_wide else _SPLIT)._replace(splits=splits)))
    if group > 1:
        ranges.append((are_few, _FEW_WIDE_QUERIES if is_wide else _DECODING))
    possible = (each for each in ranges if not same(each[0], 0) and _fits(each[1], layer, 0, machine))
    return [(when, blocks._replace(is_grouped=group > 1)) for when, blocks in possible]


def _choices(layer: Layer, machine: Machine) -> dict[str, _Blocks]:
    decoding = {each.name: each for when, each in _for_decoding(layer, machine) if hint_of(when)}
    return decoding | _plain_choices(layer, machine)


def _plain_choices(layer: Layer, machine: Machine) -> dict[str, _Blocks]:
    queries, length = hint_of(layer.shape[-2]), round_up(hint_of(layer.inputs[1].shape[-1]), 16)
    is_wide = Dot.of(layer.inputs[:3], machine).dtype == F32
    menu = _WIDE if is_wide else _ALL_KEYS + _NARROW[:3] if _can_hold(layer, length) else _NARROW
    offered = [each for each in menu if each.queries < 2 * queries and _fits(each, layer, length, machine)]
    return {each.name: each for each in offered or [_SMALLEST]}


def _ranges(layer: Layer, tuned: _Blocks | None, machine: Machine) -> list[tuple[Any, _Blocks]]:
    queries, keys = layer.shape[-2], layer.inputs[1].shape[-1]
    decoding, plain = _for_decoding(layer, machine), _plain_choices(layer, machine).values()
    tuned = tuned if tuned in plain else None
    if is_fixed(queries, keys):
        is_needed = decoding and not is_fixed(*layer.shape)
        return [*decoding, *((True, each) for each in (tuned, *plain) if each)] if is_needed else []

    def holding(blocks: _Blocks, most: int) -> tuple[Any, _Blocks]:
        return keys <= most, blocks if is_fixed(keys) else blocks._replace(most_keys=most)

    def stepping(blocks: _Blocks) -> _Blocks:
        return blocks if is_fixed(keys) else blocks._replace(stages=min(blocks.stages, _MOST_STAGES_IF_FREE))

    is_wide = Dot.of(layer.inputs[:3], machine).dtype == F32
    few = [*decoding, (queries <= _SMALLEST.queries, stepping(_FEW_WIDE_QUERIES if is_wide else _FEW_QUERIES))]
    few += [holding(_ALL_KEYS[0], most) for most in _FEW_KEYS if not is_wide and _can_hold(layer, most)]
    many = [(True, stepping((_WIDE if is_wide else _NARROW)[0]))]
    if tuned:
        is_near = is_near_hint(queries, tuned.queries) & is_near_hint(keys, 16)
        if tuned.keys:
            (few if is_fixed(keys) else many).insert(0, (is_near, stepping(tuned)))
        else:
            has_room, blocks = holding(tuned, round_up(hint_of(keys), 16))
            few.insert(0, (has_room & is_near, blocks))
    ranges = [(when, each) for when, each in few + many if _fits(each, layer, each.most_keys, machine)]
    ranges.append((True, _SMALLEST))
    if is_fixed(keys) or not any(same(each.shape[-2:], (queries, keys)) for each in layer.inputs[3:]):
        return ranges
    twins = []
    for when, each in ranges:
        if each.queries > _SMALLEST.queries and not 0 < each.most_keys <= _FEW_KEYS[0]:
            twins.append((when & (keys % _ALIGNED_KEYS == 0), each._replace(is_aligned=True)))
        twins.append((when, each))
    return twins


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
        if blocks.is_aligned:
            source.assume_multiple(self._keys, _ALIGNED_KEYS)
        self._scale = _plain_scale(self._core, self._operands)
        self._axis = axis = len(self._leading)

        group = self._leading[-1] if blocks.is_grouped else 1
        self._row_axes, self._row_count = [axis, *[axis - 1] * blocks.is_grouped], self._queries * group
        width, self._strips = _width(self._values), divide_up(self._row_count, blocks.queries)
        shares, panels = 1 if blocks.whole_heads else self._strips, divide_up(self._values, width)
        self._programs = math.prod(self._leading) // group * shares * panels * blocks.splits
        program = source.let(source.program // blocks.splits) if blocks.splits > 1 else source.program
        self._head = Walk(source.let(program // source.size(shares * panels)), tuple(range(axis - blocks.is_grouped)))
        self._strip = program // source.size(panels) % source.size(shares)
        self._columns = self._walk(program % source.size(panels) * width, width, self._values, ACROSS)
        self._result_shape = blocks.queries, width

    def launches(self) -> list[Launch]:
        blocks, joining = self._blocks, []
        if blocks.splits > 1:
            joining = [self._joining_launch(self._attend_to_share())]
        elif blocks.keys:
            self._attend_in_steps()
        else:
            self._attend_to_all()
        return [self._source.launch(self._programs, blocks.warps, blocks.stages, blocks.registers), *joining]

    def _begun(self) -> _Running:
        source = self._source
        self._take_queries(self._strip)
        highest, weight = (source.full(start, F32, (self._blocks.queries, 1)) for start in (-math.inf, 0))
        return _Running(highest, weight, source.full(0, F32, self._result_shape))

    def _attend_to_share(self) -> list[Strided]:
        """Gives where each of the running figures is stored, as [..., queries, splits, its width]."""
        source, block, splits, state = self._source, self._blocks.keys, self._blocks.splits, self._begun()
        split, keys = source.let(source.program % splits), source.size_value(self._keys)
        with source.loop(split * block, keys, splits * block) as start:
            self._attend(self._fetch(start, block, keys), state)
        rows = (*self._leading, self._queries)
        most_rows = smallest(math.prod(rows), source.machine.hardware.sm_count * self._blocks.queries)
        places = []
        for figure, width in zip(state, (1, 1, self._values), strict=True):
            place = allocate((*rows, splits, width), F32, tuple(range(len(rows) + 2)))
            places.append(place._replace(buffer=Buffer(F32, most_rows * splits * width)))
            columns = [self._columns._replace(axes=(self._axis + 2,))] * (figure is state.total)
            walks = self._head, self._rows, Walk(split, (self._axis + 1,)), *columns
            Tile(source, place.shape, walks).store(places[-1], figure)
        return places

    def _joining_launch(self, figures: Sequence[Strided]) -> Launch:
        """A program for each query, and a thread for each of its values."""
        source = Source("attention_join", self._source.machine, [*self._placed.places, *figures])
        rows, width, axis = math.prod(self._leading) * self._queries, _width(self._values), self._axis
        panels = source.size(divide_up(self._values, width))
        row = Walk(source.let(source.program // panels), tuple(range(axis + 1)))
        columns = block_walk(source, source.program % panels * width, width, [axis + 2], self._values)
        tiles = (
            Tile(source, figures[-1].shape, (row, Walk(literal(at), (axis + 1,)), columns))
            for at in range(self._blocks.splits)
        )
        shares = [_Running(*map(tile.load, figures)) for tile in tiles]
        base = source.let(_base(source.let(reduce(_higher, (each.highest for each in shares)))))
        total, weight = source.full(0, F32, (width,)), source.full(0, F32)
        for share in shares:
            fading = source.let(self._power(share.highest, base))
            total, weight = source.let(fma(share.total, fading, total)), source.let(fma(share.sum, fading, weight))
        self._finish(Tile(source, self._placed.layer.shape, (row, columns._replace(axes=(axis + 1,)))), total, weight)
        return source.launch(rows * divide_up(self._values, width), divide_up(width, 32), registers=128)

    def _attend_in_steps(self) -> None:
        source, block, state = self._source, self._blocks.keys, self._begun()
        steps, end, tail = divide_up(self._keys, block), self._keys, None
        if is_fixed(end) and (rest := end % block) and (short := max(power_of_two(rest), 16)) < block:
            steps, end = steps - 1, end - rest  # A short last block is asked for first, so the loop hides the wait.
            tail = self._fetch(end, short, literal(self._keys))
        if not always(steps == 0):
            with source.repeat(steps) as step:
                self._attend(self._fetch(step * block, block, end), state)
        if tail:
            self._attend(tail, state)
        self._finish(self._result_tile(), state.total, state.sum)

    def _attend_to_all(self) -> None:
        """The keys are held in pieces whose lengths are powers of two: 197 as 128, 64 and 16."""
        source, let, pieces, start = self._source, self._source.let, [], 0
        while start < (most := self._blocks.most_keys or self._keys):
            length = power_of_two(round_up(most - start, 16) + 1) // 2
            end = start + length if always(start + length <= self._keys) else source.size_value(self._keys)
            pieces.append(self._fetch(start, length, end))
            start += length
        with source.repeat(self._strips if self._blocks.whole_heads else 1) as strip:
            self._take_queries(strip if self._blocks.whole_heads else self._strip)
            scores = [self._scores(keys) for keys in pieces]
            base = let(_base(let(reduce(_higher, map(_row_highest, scores)))))
            weights = [let(self._power(each, base)) for each in scores]
            total = source.full(0, F32, self._result_shape)
            for each, keys in zip(weights, pieces, strict=True):
                total = let(self._dot.multiply_add(self._dot.side(each), keys.v, total))
            self._finish(self._result_tile(), total, let(sum_of(call("hs.row_sum", each) for each in weights)))

    def _take_queries(self, strip: Value) -> None:
        count = self._blocks.queries
        self._rows = block_walk(self._source, strip * count, count, self._row_axes, self._row_count, DOWN)
        self._held_queries = self._load_queries(0) if always(self._depth <= _WIDEST) else None

    def _finish(self, tile: Tile, total: Value, weight: Value) -> None:
        """`total` is the weighted sum of the values, and `weight` the sum of the weights."""
        result = total * (1.0 / weight)
        finish(tile, self._placed, tile.source.let(where(weight > 0, result, 0.0) if self._core.zero_nan else result))

    def _result_tile(self) -> Tile:
        return self._tile(self._queries, self._values, self._rows, self._columns)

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
        k = self._load_keys(0, walk) if always(self._depth <= _WIDEST) else None
        return _Keys(walk, count, k, self._side(self._v, self._walk(start, count, end, DOWN), self._columns))

    def _scores(self, keys: _Keys) -> Value:
        source, depth, walk = self._source, _width(self._depth), keys.walk
        dots = source.full(0, F32, (self._blocks.queries, keys.length))
        with source.repeat(divide_up(self._depth, depth)) as piece:
            q = self._held_queries or self._load_queries(piece * depth)
            k = keys.k or self._load_keys(piece * depth, walk)
            source.assign(dots, self._dot.multiply_add(q, k, dots))
        tile = self._tile(self._queries, self._keys, self._rows, walk)
        rendering = Rendering(source, self._core.scores, self._operands, tile.load, tile.masks)
        (scores,) = [dots] if self._scale else rendering.results(dots)
        return source.let(where(walk.mask, scores, -math.inf)) if walk.mask else scores

    def _power(self, scores: Value, base: Value) -> Value:
        return call("hs.rough_exp2", (scores - base) * ((self._scale or 1) * _LOG2_E), returns=F32)

    def _attend(self, keys: _Keys, state: _Running) -> None:
        source, dot, scores = self._source, self._dot, self._scores(keys)
        highest = source.let(_higher(state.highest, _row_highest(scores)))
        base = source.let(_base(highest))
        weights, fading = (source.let(self._power(each, base)) for each in (scores, state.highest))
        source.assign(state.highest, highest)
        source.assign(state.sum, fma(state.sum, fading, call("hs.row_sum", weights)))
        source.assign(state.total, dot.multiply_add(dot.side(weights), keys.v, state.total * fading))


def _plain_scale(core: Attention, operands: Sequence[Strided]) -> float | None:
    """The positive number by which the dots are multiplied, if that is all. It then joins the exponential's factor."""
    facts = FormulaFacts(core.scores, operands)
    found = facts.match(core.scores.results[0], ("mul", ("core",), "scale"))
    scale = facts.constant(found["scale"]) if found else None
    return float(scale.item()) if scale is not None and scale.size == 1 and 0 < scale.item() <= 1 else None


def _base(highest: Value) -> Value:
    """Until a row meets a key that is not masked, its weights must come out as 0 and not as NaN."""
    return where(highest.equals(-math.inf), literal(0.0), highest)


def _higher(a: Value, b: Value) -> Value:
    return call("tl.maximum", a, b)


def _row_highest(scores: Value) -> Value:
    return call("tl.max", scores, 1, keep_dims=True)


GENERATOR = KernelGenerator(
    lambda layer: Needs(-1, (Need(),) * len(layer.inputs)),
    _choices,
    lambda *given: _Attention(*given).launches(),
    _ranges,
)
