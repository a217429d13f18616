"""Depthwise convolution with a small window, which rolls along a whole line for a few vectors of channels.

Each column of inputs is loaded once, and added to the sums of the outputs that see it. A finished sum goes from its
register to the epilogue.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable, joined, power_of_two
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.microkernel import VNNI, Microkernel
from halfstep.backends.cpu.launch import KernelCode
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.layers.kinds import Window
from halfstep.layers.tensor import BYTES, I16, I32, I64, U8

_LONGEST_SIDE, _LONGEST_SIDE_IN_STACKS = 3, 7  # Past these, a tile that reuses each weight for many pixels is quicker.
_LONGEST_STRIDE = 8  # Each column that a stride passes over is unrolled too.


def rolls(window: Window, in_stacks: bool) -> bool:
    *others, taps = window.kernel
    longest = _LONGEST_SIDE_IN_STACKS if in_stacks else _LONGEST_SIDE
    is_dense = window.dilations[-1] == 1 and window.strides[-1] <= _LONGEST_STRIDE
    return len(others) > 0 and is_dense and max(math.prod(others), taps) <= longest


@dataclass(frozen=True)
class Rolling:
    """`taps` and `stride` are along the last axis. A dot product of bytes takes `stack` lines at once."""

    dtype: np.dtype
    ukernel: Microkernel
    stack: int
    channels: int
    pixel_stride: int | None
    lines: int
    taps: int
    stride: int
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        vectors, chains = 2, 4  # Of channels in a pass, and of results that go through the epilogue together.
        if self.ukernel is VNNI:
            vectors = 4 if max(self.lines, self.taps) <= _LONGEST_SIDE else 2
            chains = vectors * code.isa.registers // 16
        for outer in code.my_range("outers"):
            for channel, span in code.spans(self.channels, vectors * code.isa.lanes):
                _Pass(self, code, outer, channel, span).roll(chains)


class _Pass:
    """One line of outputs, for one span of channels. Sums are lists, with a value for each vector of channels."""

    def __init__(self, kernel: Rolling, code: KernelCode, outer: Value, channel: Value, span: Span) -> None:
        self._kernel, self._code, self._span, lanes = kernel, code, span, code.isa.lanes
        self._offsets, sums = range(0, span.width, lanes), kernel.ukernel.sums
        x, origins = code.pointer("x", kernel.dtype) + channel, code.pointer("x.outers")
        self._lines = [x + origins[outer] + code.pointer("line_offsets")[line] for line in range(kernel.lines)]
        self._pitch = code.size("pixel_stride", kernel.pixel_stride)
        self._to_next_line = origins[(outer + 1).at_most(code.number("outers") - 1)] - origins[outer]
        self._weights = code.pointer("weights", sums) + channel * (divide_up(kernel.lines, kernel.stack) * kernel.taps)
        self._starts = code.pointer("starts", sums) + channel if kernel.dtype in BYTES else None
        self._finisher = kernel.epilogue.along(code, outer, channel, span)

    def roll(self, chains: int) -> None:
        kernel, code = self._kernel, self._code
        overlap = max(0, kernel.taps - kernel.stride)
        opened = self._add_columns([], code.value(0, I64), range(overlap))
        pending = [[Variable(each) for each in sums] for sums in opened]
        first = Variable(code.value(0, I64))
        for pixels in dict.fromkeys((chains // len(self._offsets), 1)):
            with code.repeat_while(lambda pixels=pixels: first.get() + pixels <= code.number("length")):  # type: ignore[misc]
                columns = range(overlap, (pixels - 1) * kernel.stride + kernel.taps)
                sums = self._add_columns([[each.get() for each in old] for old in pending], first.get(), columns)
                cores = [joined(each).lanes(range(self._span.width)) for each in sums[:pixels]]
                self._finisher.several([first.get() + pixel for pixel in range(pixels)], cores)
                for variables, values in zip(pending, sums[pixels:], strict=True):
                    for variable, value in zip(variables, values, strict=True):
                        variable.set(value)
                first.set(first.get() + pixels)

    def _add_columns(self, sums: list[list[Value]], first: Value, columns: range) -> list[list[Value]]:
        """To the sums of the outputs from `first` on, which grow in number. Columns count from its window's first."""
        kernel, lanes = self._kernel, self._code.isa.lanes
        stacks = divide_up(kernel.lines, kernel.stack)
        corners = [line + first * kernel.stride * self._pitch for line in self._lines]
        streams = [self._inputs(corners[i * kernel.stack :][: kernel.stack], columns) for i in range(stacks)]
        self._prefetch(corners, columns)
        for column in columns:
            if column // kernel.stride == len(sums):
                sums.append([self._start(offset) for offset in self._offsets])
            for (stack, inputs), i in itertools.product(enumerate(streams), range(len(self._offsets))):
                x, weights = next(inputs), self._weights + (i * stacks + stack) * kernel.taps * lanes
                for pixel, totals in enumerate(sums):
                    if (tap := column - pixel * kernel.stride) < kernel.taps:
                        w = (weights + tap * lanes).load(Span(lanes)).bits_as(kernel.ukernel.right)
                        totals[i] = kernel.ukernel.multiply_add(totals[i], x, w)
        return sums

    def _start(self, offset: int) -> Value:
        span, zero = Span(self._code.isa.lanes), self._code.value(0, self._kernel.ukernel.sums)
        return (self._starts + offset).load(span) if self._starts else zero.spread(span.width)

    def _inputs(self, lines: list[Pointer], columns: range) -> Iterator[Value]:
        """Each vector of channels of each column. Bytes may be read past their end, which is quicker than a part."""
        kernel, lanes, pitch = self._kernel, self._code.isa.lanes, self._kernel.pixel_stride or 0
        if kernel.ukernel is VNNI:
            together = 4 // len(self._offsets) if pitch % 4 == 0 and 0 < pitch <= len(self._offsets) * lanes else 1
            for column in columns[::together]:
                count = min(together, columns.stop - column)
                starts = [i * pitch + offset for i in range(count) for offset in self._offsets]
                span = Span(power_of_two(starts[-1] + lanes))
                yield from _stacked([(line + self._pitch * column).load(span) for line in lines], starts, lanes)
            return
        span = Span(len(self._offsets) * lanes) if kernel.dtype in BYTES else self._span
        for column in columns:
            values = convert((lines[0] + self._pitch * column).load(span), kernel.ukernel.sums)
            yield from (values.padded(offset + lanes).lanes(range(offset, offset + lanes)) for offset in self._offsets)

    def _prefetch(self, corners: list[Pointer], columns: range) -> None:
        """What the next line of outputs adds. The processor foresees that only if one pass takes all the channels."""
        kernel = self._kernel
        if self._span.width < kernel.channels:
            offsets = range(0, self._span.width, CACHE_LINE // kernel.dtype.itemsize)
            for line, column, offset in itertools.product(corners[-kernel.stride :], columns, offsets):
                (line + self._to_next_line + self._pitch * column + offset).prefetch()


def _stacked(lines: list[Value], starts: list[int], lanes: int) -> list[Value]:
    """A vector from each of up to four starts. Byte i of a lane is from line i, and any others meet weights of zero."""
    quarters = lanes // 4

    def unpacked(a: Value, b: Value) -> list[Value]:
        """x86 interleaves half of each 16 bytes at a time."""
        half = a.width // quarters // 2
        halves = ([lane for lane in range(a.width) if lane // half % 2 == part] for part in (0, 1))
        return [a.lanes([lane + side for lane in picks for side in (0, a.width)], b) for picks in halves]

    order = [start // 4 + quarter for quarter in range(quarters) for start in (starts * 4)[:4]]
    a, b, c, d = ([line.bits_as(I32).lanes(order).bits_as(U8) for line in lines] * 4)[:4]
    pairs = zip(unpacked(a, b), unpacked(c, d), strict=True)
    words = [each for low, high in pairs for each in unpacked(low.bits_as(I16), high.bits_as(I16))]
    return [each.bits_as(U8) for each in words[: len(starts)]]
