"""The elements that one program works on, and where they lie in each tensor.

Sizes and strides are written into the source. From them Triton works out which accesses are contiguous and aligned.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from halfstep.backends.cuda.launch import divide_up, power_of_two
from halfstep.backends.cuda.source import Source, number_text
from halfstep.backends.strided import Strided, merged_axes
from halfstep.ir.graph import Shape
from halfstep.layers.tensor import BOOL, FLOATS

_THREADS = 128
_PROGRAMS_PER_PROCESSOR = 4


class Walk(NamedTuple):
    """One index that counts through several axes, the last of them fastest. `mask` is false past the end."""

    position: str
    axes: tuple[int, ...]
    mask: str = ""


def all_of(masks: Iterable[str]) -> str:
    return " & ".join(f"({mask})" for mask in masks if mask)


def sum_of(terms: Iterable[str]) -> str:
    return " + ".join(term for term in terms if term and term != "0") or "0"


def digits(index: str, sizes: Sequence[int]) -> list[str]:
    """The coordinates that an index stands for. The first is not wrapped, so its size is not in the source."""
    coordinates = []
    for position, size in enumerate(sizes):
        inner = math.prod(sizes[position + 1 :])
        text = index if inner == 1 else f"{index} // {inner}"
        coordinates.append("0" if size == 1 else f"({text} % {size})" if position else f"({text})")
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

    def plain(self) -> "Tile":
        """For places that have the tile's axes already."""
        return replace(self, arrange=None)

    def coordinate(self, axis: int) -> str:
        walk = next(walk for walk in self.walks if axis in walk.axes)
        return digits(walk.position, [self.shape[each] for each in walk.axes])[walk.axes.index(axis)]

    def offset(self, strides: Sequence[int]) -> str:
        terms = []
        for walk in self.walks:
            runs = merged_axes([self.shape[axis] for axis in walk.axes], [[strides[axis] for axis in walk.axes]])
            for digit, (_, (stride,)) in zip(digits(walk.position, [size for size, _ in runs]), runs, strict=True):
                terms.append("" if not stride else digit if stride == 1 else f"{digit} * {stride}")
        return sum_of(terms)

    def address(self, place: Strided, whole: bool = False) -> str:
        """It is broadcast along the walks that do not move through the tensor, unless it is to be `whole`."""
        strides = self.arranged(place).strides
        idle = [f"{walk.position} * 0" for walk in self.walks if whole and not _moves(walk, strides)]
        return f"{self.source.pointer(place)} + ({sum_of([self.offset(strides), *idle])})"

    @property
    def masks(self) -> list[str]:
        return [walk.mask for walk in self.walks if walk.mask]

    @property
    def mask(self) -> str:
        return all_of(self.masks)

    def load(self, place: Strided) -> str:
        """Lanes past the end hold anything."""
        strides = self.arranged(place).strides
        return self.read(place, self.address(place), all_of(w.mask for w in self.walks if _moves(w, strides)))

    def load_whole(self, place: Strided, shift: str = "", inside: str = "", fill: float = 0) -> str:
        """The elements `shift` further on. Lanes past the end, or not `inside`, hold `fill`."""
        address = sum_of([self.address(place, whole=True), shift and f"({shift})"])
        return self.read(place, address, all_of([self.mask, inside]), fill)

    def read(self, place: Strided, address: str, mask: str, fill: float | None = None) -> str:
        if fill and mask and place.dtype not in FLOATS:
            # Triton 3.6 gives a narrow integer's fill to only one lane of each word, and its sign to the others.
            loaded, filler = self.read(place, address, mask), self.source.full(fill, place.dtype)
            return self.source.let(f"tl.where({mask}, {loaded}, {filler})")
        other = "" if fill is None else f", other={number_text(fill, place.dtype)}"
        text = f"tl.load({address}, mask={mask}{other})" if mask else f"tl.load({address})"
        return self.source.let(f"{text} != 0" if place.dtype == BOOL else text)

    def store(self, place: Strided, value: str) -> None:
        self.source.line(f"tl.store({self.address(place, whole=True)}, {value}, mask={self.mask or None})")


def _moves(walk: Walk, strides: Sequence[int]) -> bool:
    return any(strides[axis] for axis in walk.axes)


def without_axes(place: Strided, shape: Shape, axes: Iterable[int]) -> Strided:
    """The place stretched to `shape` by standing still along `axes`, which the kernel then indexes itself."""
    still = set(axes)
    return place.with_axes(shape, [0 if axis in still else stride for axis, stride in enumerate(place.strides)])


def block_walk(source: Source, start: str, block: int, axes: Sequence[int], end: str | int, spread: str = "") -> Walk:
    """`block` indices from `start`, up to `end`. `spread` gives them their axis in a tile of several."""
    index = source.let(f"({start} + tl.arange(0, {block})){spread}")
    is_whole = isinstance(end, int) and end % block == 0
    return Walk(index, tuple(axes), "" if is_whole else source.let(f"{index} < {end}"))


def flat_block(source: Source, size: int, per_thread: int) -> int:
    """Each thread takes up to `per_thread` elements, and fewer where that is needed to keep the card busy."""
    share = divide_up(size, _THREADS * _PROGRAMS_PER_PROCESSOR * source.machine.hardware.processors)
    return _THREADS * min(per_thread, power_of_two(share))


def flat_tile(source: Source, shape: Shape, order: Sequence[int], per_thread: int) -> tuple[Tile, int, int]:
    """A run of elements in the given order of axes. Also gives its length, and the number of programs."""
    size = math.prod(shape)
    block = flat_block(source, size, per_thread)
    sample = math.prod(shape[1:]) if len(shape) > 1 else size
    walk = block_walk(source, f"{source.program} * {block}", block, order, source.count(size, sample))
    return Tile(source, shape, (walk,)), block, divide_up(size, block)
