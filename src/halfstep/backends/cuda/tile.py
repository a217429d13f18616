"""The elements that one program works on, and where they lie in each tensor.

Fixed sizes and strides are written into the source, and terms are arguments that state what divides them. From both,
Triton works out which accesses are contiguous and aligned.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from halfstep.backends.cuda.launch import common_factor, power_of_two
from halfstep.backends.cuda.routing import Routed
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.values import (
    ACROSS,
    DOWN,
    Address,
    Mask,
    Operand,
    Spread,
    Value,
    all_of,
    arange,
    call,
    literal,
    sum_of,
)
from halfstep.backends.strided import Strided, dense_strides, merged_axes
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed, upper_bound
from halfstep.ir.sizes.terms import is_one, same

_THREADS = 128
_PROGRAMS_PER_SM = 4


class Walk(NamedTuple):
    """One index that counts through several axes, the last of them fastest. `mask` is false past the end."""

    position: Value
    axes: tuple[int, ...]
    mask: Mask = None


def digits(source: Source, index: Value, sizes: Sequence[int]) -> list[Value]:
    """The coordinates that an index stands for. The first is not wrapped, so its size is not in the source.

    Terms divide one after another, so that the coordinates share those slow divisions.
    """
    coordinates = []
    for position, size in enumerate(sizes):
        inner, quotient = sizes[position + 1 :], index
        for divisor in [math.prod(inner)] if is_fixed(*inner) else inner[::-1]:
            quotient = quotient if is_one(divisor) else quotient // source.size(divisor)
        coordinates.append(literal(0) if is_one(size) else quotient % source.size(size) if position else quotient)
    return coordinates


@dataclass(frozen=True)
class Tile:
    source: Source
    shape: Shape
    walks: tuple[Walk, ...]
    arrange: Callable[[Strided], Strided] | None = None
    """Gives a layer's tensor the tile's axes, where broadcasting is not enough."""
    row_starts: Mapping[Routed, Value] = field(default_factory=dict)
    """Those that were found beforehand, for tiles that share their rows."""

    def arranged(self, place: Strided) -> Strided:
        return self.arrange(place) if self.arrange else place.broadcast(self.shape)

    def coordinate(self, axis: int) -> Value:
        walk = next(walk for walk in self.walks if axis in walk.axes)
        return digits(self.source, walk.position, [self.shape[each] for each in walk.axes])[walk.axes.index(axis)]

    def address(self, place: Strided, whole: bool = False) -> Address:
        """The address is broadcast along the walks that do not move through the tensor, unless it is to be `whole`."""
        strides = self.arranged(place).strides
        still = [walk.position * 0 for walk in self.walks if whole and not _moves(walk, strides)]
        if not isinstance(route := place.buffer, Routed):
            return self.source.pointer(place) + sum_of(self._offsets(strides) + still)
        column = sum_of(self._offsets(self.arranged(place.with_axes(place.shape[-1:], (1,))).strides))
        start = self.row_starts.get(route) or self.row_start(place)
        return self.source.pointer(place._replace(buffer=route.real)) + sum_of(
            [start, *self._steps(column, route.column_loops), *still]
        )

    def row_start(self, place: Strided) -> Value:
        """Where each of the tile's rows starts, in a routed place. Lanes past the end read the table too."""
        route, source, rows = place.buffer, self.source, (*place.shape[:-1], 1)
        assert isinstance(route, Routed)
        numbers = place.with_axes(rows, dense_strides(rows, tuple(range(len(rows)))))
        row, (length,) = sum_of(self._offsets(self.arranged(numbers).strides)), route.table.shape
        entry = source.index(source.load(source.pointer(route.table) + row % length, None))
        return source.let(row // length * route.sample_stride + entry * route.unit)

    def _offsets(self, strides: Sequence[int]) -> list[Value]:
        """The terms whose sum is each element's offset."""
        terms = []
        for walk in self.walks:
            loops = merged_axes([self.shape[axis] for axis in walk.axes], [[strides[axis] for axis in walk.axes]])
            terms += self._steps(walk.position, loops)
        return terms

    def _steps(self, index: Value, loops: Sequence[tuple[int, tuple[int, ...]]]) -> list[Value]:
        coordinates = digits(self.source, index, [size for size, _ in loops])
        return [
            digit if is_one(stride) else digit * self.source.size(stride)
            for digit, (_, (stride,)) in zip(coordinates, loops, strict=True)
            if not same(stride, 0)
        ]

    @property
    def masks(self) -> list[Value]:
        return [walk.mask for walk in self.walks if walk.mask]

    def load(self, place: Strided) -> Value:
        """Lanes past the end hold anything."""
        strides = self.arranged(place).strides
        return self.source.load(self.address(place), all_of(walk.mask for walk in self.walks if _moves(walk, strides)))

    def load_whole(self, place: Strided, shift: Operand | None = None, inside: Mask = None, fill: float = 0) -> Value:
        """The elements `shift` further on. Lanes past the end, or not `inside`, hold `fill`."""
        address = self.address(place, whole=True)
        address = address if shift is None else address + self.source.size(shift)
        return self.source.load(address, all_of([*self.masks, inside]), fill)

    def store(self, place: Strided, value: Value) -> None:
        self.source.store(self.address(place, whole=True), value, all_of(self.masks))


def _moves(walk: Walk, strides: Sequence[int]) -> bool:
    return not all(same(strides[axis], 0) for axis in walk.axes)


def without_axes(place: Strided, shape: Shape, axes: Iterable[int]) -> Strided:
    """The place stretched to `shape` by standing still along `axes`, which the kernel then indexes itself."""
    still = set(axes)
    return place.with_axes(shape, [0 if axis in still else stride for axis, stride in enumerate(place.strides)])


def block_walk(
    source: Source, start: Value | int, block: int, axes: Sequence[int], end: Value | int, spread: Spread = ()
) -> Walk:
    """`block` indices from `start`, up to `end`. `spread` gives them their axis in a tile of several.

    The walk has no mask if `end` is a size that whole blocks reach. A `literal` end always gets one.
    """
    indices = start + arange(block)
    position = source.let(indices[spread] if spread else indices)
    is_whole = not isinstance(end, Value) and common_factor(end) % block == 0
    return Walk(position, tuple(axes), None if is_whole else source.let(position < source.size(end)))


def in_runs(source: Source, columns: Walk, length: int) -> Walk:
    """Columns of which Triton is to give a thread no more than so many neighbours.

    Those that run through several axes get no such hint. Triton could not follow it through their divisions, and would
    then move single values.
    """
    if len(columns.axes) > 1:
        return columns
    return columns._replace(position=source.let(call("tl.max_contiguous", columns.position, [1, length])))


def flat_tile(source: Source, shape: Shape, order: Sequence[int], per_thread: int) -> tuple[Tile, int, int]:
    """A run of elements in the given order of axes. Also gives its length, and the number of programs.

    Each thread takes up to `per_thread` elements, and fewer where that is needed to keep the GPU busy.
    """
    size = math.prod(shape)
    share = divide_up(upper_bound(size), _THREADS * _PROGRAMS_PER_SM * source.machine.hardware.sm_count)
    block = _THREADS * min(per_thread, power_of_two(share))
    sample = math.prod(shape[1:]) if len(shape) > 1 else size
    walk = block_walk(source, source.program * block, block, order, source.count(size, sample))
    return Tile(source, shape, (walk,)), block, divide_up(size, block)


def vector_tile(source: Source, shape: Shape, order: Sequence[int], width: int) -> tuple[Tile, tuple[int, int], int]:
    """As `flat_tile`, with a row for each thread, whose coordinates are found once. `width` divides the last axis."""
    vectors, total = shape[order[-1]] // width, math.prod(shape) // width
    numbers = block_walk(source, source.program * _THREADS, _THREADS, (), source.count(total), DOWN)
    rows = Walk(source.let(numbers.position // source.size(vectors)), tuple(order[:-1]), numbers.mask)
    columns = Walk(source.let(numbers.position % source.size(vectors) * width + arange(width)[ACROSS]), (order[-1],))
    return Tile(source, shape, (rows, columns)), (_THREADS, width), divide_up(total, _THREADS)
