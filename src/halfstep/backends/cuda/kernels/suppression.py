"""Non-maximum suppression. A wide kernel lists the scores that pass, and then one program for each group picks.

A candidate is one positive 64-bit key: its score's order, and then its place, so no two are equal and the order of the
list does not matter. Nothing is sorted. A program holds a round of the highest keys in registers, and each step keeps
the highest and drops all that it overlaps. Where more pass than a round holds, bisection finds each round's lowest key.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import Operand, Value, arange, call, cast, literal, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided, allocate
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.layers.kinds import Suppression
from halfstep.layers.tensor import F32, I32, I64

_BLOCK = 1024
_ROUND, _ROUND_WARPS = 1024, 8
_PLACES = 2**31 - 1


class _Lists(NamedTuple):
    """For each group: how many scores passed, their keys, and the keys of the present round."""

    counts: Strided
    keys: Strided
    round_keys: Strided


class _Box(NamedTuple):
    left: Value
    top: Value
    right: Value
    bottom: Value
    area: Value
    label: Value


def _least(a: Value, b: Operand) -> Value:
    return call("tl.minimum", a, b)


def _most(a: Value, b: Operand) -> Value:
    return call("tl.maximum", a, b)


def _count(mask: Value) -> Value:
    return call("tl.sum", mask.to(I32), 0)


def _slots(start: Value, mask: Value) -> Value:
    return start + call("tl.cumsum", mask.to(I32), 0) - 1


def _clearing(source: Source, counts: Strided) -> Launch:
    walk = block_walk(source, source.program * _BLOCK, _BLOCK, (0,), source.count(counts.shape[0]))
    source.store(source.pointer(counts) + walk.position, source.full(0, I32, (_BLOCK,)), walk.mask)
    return source.launch(divide_up(counts.shape[0], _BLOCK))


def _listing(source: Source, core: Suppression, scores: Strided, least: Strided, lists: _Lists) -> Launch:
    groups, size = lists.keys.shape
    blocks = divide_up(size, _BLOCK)
    group = source.let(source.program // source.size(blocks))
    walk = block_walk(source, source.program % source.size(blocks) * _BLOCK, _BLOCK, (2, 3), size)
    tile = Tile(source, scores.shape, (Walk(group, (0, 1)), walk))
    score, threshold = source.let(tile.load_whole(scores).converted(F32)), tile.load(least)
    is_high = score >= threshold if core.takes_equal_score else score > threshold
    passes = source.let(is_high & walk.mask if walk.mask else is_high)
    found = source.let(_count(passes))
    with source.when(found > 0):
        start = source.let(Value(call("tl.atomic_add", source.pointer(lists.counts) + group, found).text, I32))
        order = call("hs.sort_key", score, returns=I32).to(I64) + 2**31
        keys = source.pointer(lists.keys) + group * source.size(size)
        source.store(keys + _slots(start, passes), (order << 31) + (_PLACES - walk.position), passes)
    return source.launch(groups * blocks)


class _Picker:
    """Writes the kernel that picks one group's boxes."""

    def __init__(self, source: Source, placed: PlacedLayer, lists: _Lists) -> None:
        core, (boxes, scores, _, overlap, limit), (result,) = placed.layer.core, placed.inputs, placed.outputs
        assert isinstance(core, Suppression) and boxes and scores and overlap and limit and result
        self._source, self._core, self._classes, self._result = source, core, scores.shape[3], result
        self._boxes, group = boxes.broadcast((*scores.shape, 4)), source.let(source.program)
        self._first_box, self._first_pick = (
            source.let(Tile(source, place.shape, (Walk(group, (0, 1)),)).address(place))
            for place in (self._boxes, result)
        )
        self._keys = source.let(source.pointer(lists.keys) + group * source.size(lists.keys.shape[1]))
        self._round_keys = source.let(source.pointer(lists.round_keys) + group * _ROUND)
        self._listed = source.load(source.pointer(lists.counts) + group, None)
        self._most_overlap = source.load(source.pointer(overlap), None)
        given = source.load(source.pointer(limit), None)
        self._limit = source.let(cast(_least(_most(given, 0), source.size(result.shape[2])), I32))
        self._kept = source.full(0, I32)

    def write(self) -> None:
        source, listed, most = self._source, self._listed, self._core.most_candidates
        ceiling, unseen = source.full(2**63 - 1, I64), source.let(listed)
        wanted = source.let(listed if most is None else _least(listed, min(most, _PLACES)))
        with source.repeat_while((wanted > 0) & (self._kept < self._limit)):
            floor, taken = self._bisect(ceiling, unseen, wanted)
            self._pick_from(self._round(floor, ceiling, taken))
            source.assign(ceiling, floor)
            source.assign(unseen, unseen - taken)
            source.assign(wanted, wanted - taken)
        room, nothing = source.size(self._result.shape[2]), source.full(-1, I32, (_ROUND,))
        with source.loop(0, room, _ROUND) as first:
            ranks = source.let(first + arange(_ROUND))
            self._store(ranks, nothing, nothing, (ranks >= self._kept) & (ranks < room))

    @contextmanager
    def _scan(self, floor: Value, ceiling: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the list: its keys, and which of them lie from the floor up to the ceiling."""
        source = self._source
        with source.loop(0, self._listed, _ROUND) as first:
            at = source.let(first + arange(_ROUND))
            keys = source.load(self._keys + at, at < self._listed, 0)
            yield keys, source.let((keys > 0) & (keys >= floor) & (keys < ceiling))

    def _bisect(self, ceiling: Value, unseen: Value, wanted: Value) -> tuple[Value, Value]:
        """The next round's lowest key, and its count: all that are wanted, or else at least half of a round."""
        source = self._source
        most, fewest = source.let(_least(wanted, _ROUND)), source.let(where(wanted <= _ROUND, wanted, _ROUND // 2))
        floor, low, high, taken = source.full(0, I64), source.full(0, I64), source.let(ceiling), source.let(unseen)
        with source.repeat_while((taken > most) | (taken < fewest)):
            source.assign(floor, low + (high - low) // 2)
            tally = source.full(0, I32, (_ROUND,))
            with self._scan(floor, ceiling) as (_, is_inside):
                source.increase(tally, is_inside.to(I32))
            source.assign(taken, call("tl.sum", tally, 0))
            source.assign(low, where(taken > most, floor, low))
            source.assign(high, where(taken > most, high, floor))
        return floor, taken

    def _round(self, floor: Value, ceiling: Value, taken: Value) -> Value:
        """The barriers also let every thread see the picks of earlier rounds."""
        source = self._source
        filled = source.full(0, I32)
        source.run("tl.debug_barrier")
        with self._scan(floor, ceiling) as (keys, is_inside):
            source.store(self._round_keys + _slots(filled, is_inside), keys, is_inside)
            source.increase(filled, _count(is_inside))
        source.run("tl.debug_barrier")
        return source.load(self._round_keys + arange(_ROUND), arange(_ROUND) < taken, 0)

    def _pick_from(self, keys: Value) -> None:
        """A key becomes 0 when it is kept or dropped."""
        source, kept = self._source, self._kept
        candidates = self._box(*self._place(keys))
        with source.loop(kept) as rank:
            pick = self._first_pick + rank * source.size(self._result.strides[2])
            label = source.load(pick + 1, None) if self._result.shape[3] > 1 else source.full(0, I32)
            source.assign(keys, where(self._spares(self._box(source.load(pick, None), label), candidates), keys, 0))
        best = source.let(call("tl.max", keys, 0))
        with source.repeat_while((best > 0) & (kept < self._limit)):
            number, label = self._place(best)
            self._store(kept, number, label, None)
            source.assign(keys, where(self._spares(self._box(number, label), candidates) & (keys < best), keys, 0))
            source.assign(best, call("tl.max", keys, 0))
            source.assign(kept, kept + 1)

    def _place(self, keys: Value) -> tuple[Value, Value]:
        source, classes = self._source, self._source.size(self._classes)
        place = source.let(where(keys > 0, _PLACES - (keys & literal(_PLACES)).to(I32), 0))
        return source.let(cast(place // classes, I32)), source.let(cast(place % classes, I32))

    def _store(self, rank: Value, number: Value, label: Value, mask: Value | None) -> None:
        source = self._source
        for column, value in enumerate((number, label)[: self._result.shape[3]]):
            source.store(
                self._first_pick + source.index(rank) * source.size(self._result.strides[2]) + column, value, mask
            )

    def _box(self, number: Value, label: Value) -> _Box:
        source, (box_stride, class_stride, corner_stride) = self._source, self._boxes.strides[2:]
        offset = source.index(number) * source.size(box_stride) + source.index(label) * source.size(class_stride)
        start = source.let(self._first_box + offset)
        x1, y1, x2, y2 = (
            source.let((start + source.size(at * corner_stride)).load().converted(F32)) for at in range(4)
        )
        width, height = (call("tl.abs", side) + float(self._core.area_margin) for side in (x2 - x1, y2 - y1))
        corners = x1, y1, x2, y2
        if self._core.orders_corners:
            corners = _least(x1, x2), _least(y1, y2), _most(x1, x2), _most(y1, y2)
        return _Box(*map(source.let, (*corners, width * height, label)))

    def _spares(self, kept: _Box, others: _Box) -> Value:
        source, core, margin = self._source, self._core, float(self._core.overlap_margin)
        width = source.let(_least(others.right, kept.right) - _most(others.left, kept.left))
        height = source.let(_least(others.bottom, kept.bottom) - _most(others.top, kept.top))
        shared = source.let(where((width >= 0.0) & (height >= 0.0), (width + margin) * (height + margin), margin))
        union = source.let(others.area + kept.area - shared)
        # The division is slow for a zero, which most intersections are.
        is_met = source.let((union > 0.0) & (shared > 0.0))
        ratio = call("tl.div_rn", where(is_met, shared, 1.0), where(is_met, union, 1.0))
        overlap = source.let(where(is_met, ratio, 0.0))
        hits = overlap >= self._most_overlap if core.drops_equal_overlap else overlap > self._most_overlap
        return ~(hits if core.across_classes else hits & others.label.equals(kept.label))


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, (_, scores, least, _, _) = placed.layer.core, placed.inputs
    assert isinstance(core, Suppression) and scores and least
    groups, size = math.prod(scores.shape[:2]), math.prod(scores.shape[2:])
    lists = _Lists(allocate((groups,), I32, (0,)), *(allocate((groups, n), I64, (0, 1)) for n in (size, _ROUND)))
    places = [*placed.places, *lists]
    picking = Source("nms_picks", machine, places)
    _Picker(picking, placed, lists).write()
    return [
        _clearing(Source("nms_clear", machine, [lists.counts]), lists.counts),
        _listing(Source("nms_candidates", machine, places), core, scores, least, lists),
        picking.launch(groups, _ROUND_WARPS),
    ]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(),) * 5), only_tactic("nms"), _launches)
