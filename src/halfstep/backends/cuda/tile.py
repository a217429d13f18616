"""The elements that one program works on, and where they lie in each tensor.

Fixed sizes and strides are written into the source, and terms are arguments that state what divides them. From both,
Triton works out which accesses are contiguous and aligned.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halfstep.backends.cuda.launch import common_factor, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.values import Address, Mask, Operand, Spread, Value, all_of, arange, literal, sum_of
from halfstep.backends.strided import Strided, merged_axes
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

    def arranged(self, place: Strided) -> Strided:
        return self.arrange(place) if self.arrange else place.broadcast(self.shape)

    def coordinate(self, axis: int) -> Value:
        walk = next(walk for walk in self.walks if axis in walk.axes)
        return digits(self.source, walk.position, [self.shape[each] for each in walk.axes])[walk.axes.index(axis)]

    def address(self, place: Strided, whole: bool = False) -> Address:
        """The address is broadcast along the walks that do not move through the tensor, unless it is to be `whole`."""
        strides, terms = self.arranged(place).strides, []
        for walk in self.walks:
            runs = merged_axes([self.shape[axis] for axis in walk.axes], [[strides[axis] for axis in walk.axes]])
            coordinates = digits(self.source, walk.position, [size for size, _ in runs])
            for digit, (_, (stride,)) in zip(coordinates, runs, strict=True):
                if not same(stride, 0):
                    terms.append(digit if is_one(stride) else digit * self.source.size(stride))
        terms += [walk.position * 0 for walk in self.walks if whole and not _moves(walk, strides)]
        return self.source.pointer(place) + sum_of(terms)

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
