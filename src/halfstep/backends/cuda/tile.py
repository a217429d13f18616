"""The elements that one program works on, and where they lie in each tensor.

Sizes and strides are written into the source. From them Triton works out which accesses are contiguous and aligned.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halfstep.backends.cuda.launch import divide_up, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.values import Address, Mask, Operand, Spread, Value, all_of, arange, literal, sum_of
from halfstep.backends.strided import Strided, merged_axes
from halfstep.ir.graph import Shape

_THREADS = 128
_PROGRAMS_PER_SM = 4


class Walk(NamedTuple):
    """One index that counts through several axes, the last of them fastest. `mask` is false past the end."""

    position: Value
    axes: tuple[int, ...]
    mask: Mask = None


def digits(index: Value, sizes: Sequence[int]) -> list[Value]:
    """The coordinates that an index stands for. The first is not wrapped, so its size is not in the source."""
    coordinates = []
    for position, size in enumerate(sizes):
        inner = math.prod(sizes[position + 1 :])
        quotient = index if inner == 1 else index // inner
        coordinates.append(literal(0) if size == 1 else quotient % size if position else quotient)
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
        return digits(walk.position, [self.shape[each] for each in walk.axes])[walk.axes.index(axis)]

    def address(self, place: Strided, whole: bool = False) -> Address:
        """The address is broadcast along the walks that do not move through the tensor, unless it is to be `whole`."""
        strides, terms = self.arranged(place).strides, []
        for walk in self.walks:
            runs = merged_axes([self.shape[axis] for axis in walk.axes], [[strides[axis] for axis in walk.axes]])
            for digit, (_, (stride,)) in zip(digits(walk.position, [size for size, _ in runs]), runs, strict=True):
                if stride:
                    terms.append(digit if stride == 1 else digit * stride)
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
        return self.source.load(address if shift is None else address + shift, all_of([*self.masks, inside]), fill)

    def store(self, place: Strided, value: Value) -> None:
        self.source.store(self.address(place, whole=True), value, all_of(self.masks))


def _moves(walk: Walk, strides: Sequence[int]) -> bool:
    return any(strides[axis] for axis in walk.axes)


def without_axes(place: Strided, shape: Shape, axes: Iterable[int]) -> Strided:
    """The place stretched to `shape` by standing still along `axes`, which the kernel then indexes itself."""
    still = set(axes)
    return place.with_axes(shape, [0 if axis in still else stride for axis, stride in enumerate(place.strides)])


def block_walk(
    source: Source, start: Value | int, block: int, axes: Sequence[int], end: Value | int, spread: Spread = ()
) -> Walk:
    """`block` indices from `start`, up to `end`. `spread` gives them their axis in a tile of several.

    The walk has no mask if `end` is a Python number that whole blocks reach. A `literal` end always gets one.
    """
    indices = start + arange(block)
    position = source.let(indices[spread] if spread else indices)
    is_whole = isinstance(end, int) and end % block == 0
    return Walk(position, tuple(axes), None if is_whole else source.let(position < end))


def flat_tile(source: Source, shape: Shape, order: Sequence[int], per_thread: int) -> tuple[Tile, int, int]:
    """A run of elements in the given order of axes. Also gives its length, and the number of programs.

    Each thread takes up to `per_thread` elements, and fewer where that is needed to keep the GPU busy.
    """
    size = math.prod(shape)
    share = divide_up(size, _THREADS * _PROGRAMS_PER_SM * source.machine.hardware.sm_count)
    block = _THREADS * min(per_thread, power_of_two(share))
    sample = math.prod(shape[1:]) if len(shape) > 1 else size
    walk = block_walk(source, source.program * block, block, order, source.count(size, sample))
    return Tile(source, shape, (walk,)), block, divide_up(size, block)
