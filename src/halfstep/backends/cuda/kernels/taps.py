"""Where each output of a sliding window finds its inputs."""

from typing import NamedTuple

from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, digits
from halfstep.backends.cuda.values import U32, Mask, Value, all_of, cast, sum_of
from halfstep.backends.strided import Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Window
from halfstep.layers.tensor import I32


class Taps(NamedTuple):
    """A window over the spatial axes of `x`, whose first two axes are the batch and the channels."""

    x: Strided
    window: Window
    outputs: Shape

    @property
    def corner(self) -> Strided:
        """Each output's first tap, which may lie in the padding."""
        steps = self.x.strides[2:]
        strides = [step * stride for step, stride in zip(steps, self.window.strides, strict=True)]
        start = -sum(step * before for step, (before, _) in zip(steps, self.window.pads, strict=True))
        return self.x.with_axes((*self.x.shape[:2], *self.outputs), (*self.x.strides[:2], *strides), start)

    @property
    def steps(self) -> list[int]:
        """From one tap to the next along each axis, and 0 where there is only one."""
        axes = zip(self.window.kernel, self.window.dilations, self.x.strides[2:], strict=True)
        return [dilation * stride * (extent > 1) for extent, dilation, stride in axes]

    def shift(self, source: Source, tap: Value) -> Value:
        """How far a tap, numbered through the whole kernel, lies from the first."""
        axes = zip(digits(source, tap, self.window.kernel), self.steps, strict=True)
        return sum_of(spot * source.size(step) for spot, step in axes if not same(step, 0))

    def firsts(self, tile: Tile, first_axis: int) -> dict[int, Value]:
        """The coordinate of the first tap on each axis where a tap can miss. `first_axis` is the tile's."""
        source, window, found = tile.source, self.window, {}
        for axis, (size, outputs) in enumerate(zip(self.x.shape[2:], self.outputs, strict=True)):
            (before, after), stride = window.pads[axis], window.strides[axis]
            last = (outputs - 1) * stride + (window.kernel[axis] - 1) * window.dilations[axis]
            if not same(before, 0) or (last >= size if is_fixed(last, size) else not same(after, 0)):
                found[axis] = source.let(cast(tile.coordinate(first_axis + axis) * stride - source.size(before), I32))
        return found

    def inside(self, source: Source, firsts: dict[int, Value], tap: Value) -> Mask:
        """None if no tap can lie in the padding. As unsigned numbers, negative coordinates are too large."""
        spots, dilations = digits(source, tap, self.window.kernel), self.window.dilations
        sizes = {axis: source.size(self.x.shape[2 + axis]) for axis in firsts}
        return all_of((first + spots[axis] * dilations[axis]).to(U32) < sizes[axis] for axis, first in firsts.items())
