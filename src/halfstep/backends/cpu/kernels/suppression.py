"""Non-maximum suppression. The scores that pass go on a heap, and each that comes off is held to the boxes kept so far.

A candidate is one 64-bit key: its score's order, and then its place, so that of equal scores the earlier is higher.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import SCALAR, Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.launch import (
    Argument,
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    offsets_along,
    only_tactic,
)
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import smallest
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.kinds import Layer, Suppression
from halfstep.layers.tensor import BOOL, F32, I32, I64

_PLACES = 2**32 - 1

_Order = Callable[[Value, Value], Value]


class _Box(NamedTuple):
    left: Value
    top: Value
    right: Value
    bottom: Value
    area: Value
    label: Value


def _sift_down(code: KernelCode, heap: Pointer, start: Value, count: Value, key: Value, precedes: _Order) -> None:
    """Put the key at `start`, or as far below as it belongs."""
    at, is_sinking = Variable(start), Variable(code.value(True, BOOL))
    with code.repeat_while(lambda: is_sinking.get() & (at.get() * 2 + 1 < count)):
        left = at.get() * 2 + 1
        right = (left + 1).at_most(count - 1)
        child = precedes(heap[right], heap[left]).choose(right, left)
        is_sinking.set(precedes(heap[child], key))
        with code.when(is_sinking.get()):
            (heap + at.get()).store(heap[child])
            at.set(child)
    (heap + at.get()).store(key)


def _heapify(code: KernelCode, heap: Pointer, count: Value, precedes: _Order) -> None:
    for step in code.range(count >> 1):
        parent = (count >> 1) - step - 1
        _sift_down(code, heap, parent, count, heap[parent], precedes)


def _key(score: Value, place: Value) -> Value:
    bits = score.compare("==", 0).choose(0, score.bits_as(I32))
    order = bits ^ (bits.shifted_right(31) & 0x7FFFFFFF)
    return (order.converted("sext", I64) << 32) | (place ^ _PLACES)


def _of_group(code: KernelCode, name: str, dtype: np.dtype, group: Value) -> Pointer:
    return code.pointer(name, dtype) + code.pointer(f"{name}.groups")[group]


@dataclass(frozen=True)
class Suppress:
    core: Suppression
    box_dtype: np.dtype
    score_dtype: np.dtype
    has_threshold_for_each_class: bool
    columns: int
    has_dense_picks: bool

    def emit(self, code: KernelCode) -> None:
        heap = code.scratch.of(I64)
        for group in code.my_range("groups"):
            count = self._collect(code, group, heap)
            _heapify(code, heap, count, operator.gt)
            self._select(code, group, heap, count)

    def _collect(self, code: KernelCode, group: Value, heap: Pointer) -> Value:
        """Few scores pass, so a vector of them is looked at one by one only if some do."""
        scores, thresholds = _of_group(code, "scores", self.score_dtype, group), _of_group(code, "least", F32, group)
        length, count = code.number("length"), Variable(code.value(0, I64))

        def passes(row: Pointer, lane: Value, span: Span) -> Value:
            least = (thresholds + lane).load(span) if self.has_threshold_for_each_class else thresholds.load()
            is_high = convert((row + lane).load(span), F32).compare(">=" if self.core.takes_equal_score else ">", least)
            return is_high & span.mask if span.mask else is_high

        for line in code.range(code.number("lines")):
            row = scores + line * code.number("line_stride")
            for first, span in code.spans(length, code.isa.lanes):
                with code.when(passes(row, first, span).fold(operator.or_)):
                    for lane in code.range(first, (first + span.width).at_most(length)):
                        with code.when(passes(row, lane, SCALAR)):
                            self._add(code, heap, count, _key(convert(row[lane], F32), line * length + lane))
        return count.get()

    def _add(self, code: KernelCode, heap: Pointer, count: Variable, key: Value) -> None:
        """Once it is full, the heap has its lowest key on top, which a higher one replaces."""
        held, room = count.get(), code.number("room")
        with code.when(held < room):
            (heap + held).store(key)
            count.set(held + 1)
        if self.core.most_candidates is not None:
            with code.when((held + 1).compare("==", room)):
                _heapify(code, heap, room, operator.lt)
            with code.when((held >= room) & (key > heap[0])):
                _sift_down(code, heap, code.value(0, I64), room, key, operator.lt)

    def _select(self, code: KernelCode, group: Value, heap: Pointer, count: Value) -> None:
        boxes, result = _of_group(code, "boxes", self.box_dtype, group), _of_group(code, "result", I32, group)
        most, classes = code.number("most"), code.number("classes")
        limit, shelf = code.pointer("limit").load().at_most(most), (heap + code.number("room")).of(F32)
        fields = [(shelf + most * at).of(I32 if name == "label" else F32) for at, name in enumerate(_Box._fields)]
        left, kept = Variable(count), Variable(code.value(0, I64))

        def write(rank: Value, *numbers: Value) -> None:
            for column, number in enumerate(numbers[: self.columns]):
                (result + rank * code.number("rank_stride") + column).store(number.converted("trunc", I32))

        with code.repeat_while(lambda: (left.get() > 0) & (kept.get() < limit)):
            place = (heap[0] & _PLACES) ^ _PLACES
            left.set(left.get() - 1)
            _sift_down(code, heap, code.value(0, I64), left.get(), heap[left.get()], operator.gt)
            number, label = place // classes, place % classes
            box = self._box(
                code, boxes + number * code.number("box_stride") + label * code.number("class_stride"), label
            )
            with code.when(~self._is_suppressed(code, box, fields, kept.get())):
                for field, value in zip(fields, box, strict=True):
                    (field + kept.get()).store(value)
                write(kept.get(), number, label)
                kept.set(kept.get() + 1)
        if self.has_dense_picks:
            for first, span in code.spans((most - kept.get()) * self.columns, code.isa.lanes):
                (result + kept.get() * self.columns + first).store(code.value(-1, I32), span)
        else:
            for rank in code.range(kept.get(), most):
                write(rank, code.value(-1, I64), code.value(-1, I64))

    def _box(self, code: KernelCode, start: Pointer, label: Value) -> _Box:
        x1, y1, x2, y2 = (convert(start[code.number("corner_stride") * at], F32) for at in range(4))
        width, height = (side.intrinsic("fabs") + self.core.area_margin for side in (x2 - x1, y2 - y1))
        if self.core.orders_corners:
            x1, y1, x2, y2 = x1.at_most(x2), y1.at_most(y2), x1.at_least(x2), y1.at_least(y2)
        return _Box(x1, y1, x2, y2, width * height, label.converted("trunc", I32))

    def _is_suppressed(self, code: KernelCode, box: _Box, fields: list[Pointer], kept: Value) -> Value:
        core, most_overlap = self.core, code.pointer("overlap", F32).load()
        first, is_hit = Variable(code.value(0, I64)), Variable(code.value(False, BOOL))
        with code.repeat_while(lambda: ~is_hit.get() & (first.get() < kept)):
            span = code.first_lanes(kept - first.get(), code.isa.lanes)
            rival = _Box(*((field + first.get()).load(span) for field in fields))
            width = rival.right.at_most(box.right) - rival.left.at_least(box.left)
            height = rival.bottom.at_most(box.bottom) - rival.top.at_least(box.top)
            margin = core.overlap_margin
            shared = ((width >= 0) & (height >= 0)).choose((width + margin) * (height + margin), margin)
            union = rival.area + box.area - shared
            hits = (
                (union > 0).choose(shared / union, 0).compare(">=" if core.drops_equal_overlap else ">", most_overlap)
            )
            if not core.across_classes:
                hits &= rival.label.compare("==", box.label)
            assert span.mask
            is_hit.set((hits & span.mask).fold(operator.or_))
            first.set(first.get() + span.width)
        return is_hit.get()


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (boxes, scores, least, overlap, limit), (result,) = placed.layer.core, placed.inputs, placed.outputs
    assert isinstance(core, Suppression) and boxes and scores and least and overlap and limit and result
    groups, (count, classes), (most, columns) = math.prod(scores.shape[:2]), scores.shape[2:], result.shape[2:]
    boxes, least = boxes.broadcast((*scores.shape, 4)), least.broadcast(scores.shape)
    room = count * classes if core.most_candidates is None else smallest(count * classes, core.most_candidates)
    arguments: dict[str, Argument] = {
        "groups": groups,
        "lines": 1 if is_one(classes) else count,
        "length": count if is_one(classes) else classes,
        "line_stride": scores.strides[2],
        "classes": classes,
        "room": room,
        "most": most,
        "rank_stride": result.strides[2],
        "overlap": overlap,
        "limit": limit,
    }
    arguments |= zip(("box_stride", "class_stride", "corner_stride"), boxes.strides[2:], strict=True)
    for name, place in {"boxes": boxes, "scores": scores, "least": least, "result": result}.items():
        arguments |= {name: place, f"{name}.groups": offsets_along(place, 0, 2)}
    is_dense = same(result.strides[2], columns)
    kernel = Suppress(core, boxes.dtype, scores.dtype, not same(least.strides[3], 0), columns, is_dense)
    cycles, scratch = groups * (count * classes / 2 + 50 * most), 8 * room + 4 * len(_Box._fields) * most
    return [Launch(kernel, arguments, machine.tasks_for(groups, cycles), cycles, scratch)]


def _needs(layer: Layer) -> Needs:
    return Needs(-1, (Need(), Need(-2 if is_one(layer.inputs[1].shape[3]) else -1), Need(-1), Need(), Need()))


GENERATOR = KernelGenerator(_needs, only_tactic("nms"), _launches)
