"""Depthwise convolution and pooling: each channel slides its own window.

A tile is a run of pixels along the last axis, for one vector of channels. Each input is loaded once for all the
outputs of the tile that see it. A window is a stack of lines, and those that lie in the padding are left out.
A small depthwise window rolls along its line instead (`rolling_window.py`).
"""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial, reduce

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.codegen.formulas import maximum
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.microkernel import FLOAT, VNNI, Microkernel
from halfstep.backends.cpu.kernels.rolling_window import Rolling, rolls
from halfstep.backends.cpu.kernels.tactics import microkernels_for
from halfstep.backends.cpu.launch import (
    Argument,
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    channels_last,
    fixed_or_none,
    launches_by_case,
    offsets,
    offsets_along,
)
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Halo, Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed, stacked, typical
from halfstep.ir.sizes.caches import size_cache
from halfstep.layers.kinds import Depthwise, Layer, Pool, Window
from halfstep.layers.tensor import BYTES, I8, I32, I64, U8

_MOST_UNROLLED_TAPS = 33


def halo_of(window: Window, fill: float) -> Halo | None:
    return Halo(((0, 0), (0, 0), *window.most_pads), fill) if np.any(window.most_pads) else None


def window_origins(x: Strided, window: Window, shape: tuple[int, ...]) -> Strided:
    """Where each output's first tap lies."""
    corner = -sum(before * stride for (before, _), stride in zip(window.pads, x.strides[2:], strict=True))
    steps = [step * stride for step, stride in zip(window.strides, x.strides[2:], strict=True)]
    return x.with_axes([*x.shape[:2], *shape[2:]], [*x.strides[:2], *steps], corner)


def tap_offsets(x: Strided, window: Window) -> np.ndarray:
    return offsets(
        window.kernel, tuple(gap * stride for gap, stride in zip(window.dilations, x.strides[2:], strict=True))
    )


@dataclass(frozen=True)
class Sliding:
    """`taps`, `stride` and `dilation` are along the last axis. The other taps come from a table.

    A dot product of bytes takes `stack` lines at once, with one byte of each in every lane.
    """

    op: str
    dtype: np.dtype
    ukernel: Microkernel
    stack: int
    channels: int | None
    pixel_stride: int | None
    pixels: int
    taps: int
    stride: int
    dilation: int
    shares_lines: bool
    """Whether each task takes a part of every line, as there are too few for the threads."""
    epilogue: Epilogue

    @property
    def _sums(self) -> np.dtype:
        """Weighted sums of bytes are exact in float32 too."""
        if self.op == "weigh" or self.dtype not in BYTES:
            return self.ukernel.sums
        return self.dtype if self.op == "max" else I32

    def emit(self, code: KernelCode) -> None:
        width = code.isa.lanes * 4 // self._sums.itemsize
        results = code.stack(self._sums, self.pixels * width)
        tiles = (code.number("length") + (self.pixels - 1)) // self.pixels
        for outer in code.range(code.number("outers")) if self.shares_lines else code.my_range("outers"):
            line = code.pointer("x", self.dtype) + code.pointer("x.outers")[outer]
            for tile in code.range(*code.share(tiles)) if self.shares_lines else code.range(tiles):
                first = (tile * self.pixels).at_most(code.number("length") - self.pixels)  # The last two overlap.
                for channel, span in code.spans(code.size("channels", self.channels), width):
                    source = line + first * (code.size("pixel_stride", self.pixel_stride) * self.stride) + channel
                    # Bytes may be read past their end, and a whole vector is quicker than a part.
                    read = Span(width) if self.dtype in BYTES else span
                    for pixel, total in enumerate(self._tile(code, outer, source, channel, read)):
                        (results + pixel * width).store(total)
                    finisher = self.epilogue.along(code, outer, channel, span)
                    finisher.rows(first, 0, code.value(self.pixels, I64), results, width, self.pixels)

    def _tile(self, code: KernelCode, outer: Value, source: Pointer, channel: Value, span: Span) -> list[Value]:
        lanes = code.isa.lanes
        if self.op == "weigh":
            packed = code.pointer("weights", self._sums) + channel * code.number("weight_rows")
        if self.op == "weigh" and self.dtype in BYTES:
            start = (code.pointer("starts", self._sums) + code.pointer("starts.outers")[outer] + channel).load(span)
        else:
            lowest = np.iinfo(self.dtype).min if self.dtype in BYTES else -math.inf
            start = code.value(lowest if self.op == "max" else 0, self._sums).spread(span.width)
        totals = [Variable(start) for _ in range(self.pixels)]
        seen_by: dict[int, list[tuple[Variable, int]]] = {}
        for pixel, total in enumerate(totals):
            for tap in range(self.taps):
                seen_by.setdefault(pixel * self.stride + tap * self.dilation, []).append((total, tap))

        low, high = (code.pointer("reaches")[outer * 2 + end] for end in range(2))
        for first in code.range((low < high).choose(low - low % self.stack, high), high, self.stack):
            wanted = [first + each for each in range(self.stack)]
            inside = [line.at_least(low).at_most(high - 1) if self.stack > 1 else line for line in wanted]
            lines = [source + code.pointer("line_offsets")[line] for line in inside]
            if self.op == "weigh":
                row = packed + first // self.stack * (self.taps * lanes)
                weight = cache(lambda tap, row=row: (row + tap * lanes).load(span).bits_as(self.ukernel.right))
            if self.ukernel is VNNI:
                tables = (line.compare("==", inside[i]).choose(i, 4) for i, line in enumerate(wanted))
                picks = [(code.pointer("picks", U8) + table * (4 * lanes)).load(Span(4 * lanes)) for table in tables]
            for position, readers in sorted(seen_by.items()):
                inputs = [line + code.size("pixel_stride", self.pixel_stride) * position for line in lines]
                x = _stacked(inputs, picks) if self.ukernel is VNNI else convert(inputs[0].load(span), self._sums)
                for total, tap in readers:
                    if self.op == "weigh":
                        total.set(self.ukernel.multiply_add(total.get(), x, weight(tap)))
                    else:
                        total.set(maximum(total.get(), x) if self.op == "max" else total.get() + x)
        return [total.get() for total in totals]


def _stacked(lines: list[Pointer], picks: list[Value]) -> Value:
    """Byte i of each lane comes from line i. A shuffle stays within 16 bytes, so the line is repeated first."""
    code = lines[0].code
    lanes = code.isa.lanes
    name = "llvm.x86.avx512.pshuf.b.512" if lanes == 16 else "llvm.x86.avx2.pshuf.b"
    parts = []
    for line, table in zip(lines, picks, strict=True):
        repeated = line.of(I64).load(Span(lanes // 8)).lanes([each % (lanes // 8) for each in range(lanes // 2)])
        parts.append(table.like(code.call(name, table.raw.type, repeated.bits_as(U8), table)))
    return reduce(Value.__or__, parts)


@lru_cache
def _picks(lanes: int) -> np.ndarray:
    """The shuffle for each line of a stack, and then one for a line in the padding. 128 picks zero."""
    return np.where(np.eye(5, 4, dtype=bool)[:, None], np.arange(lanes)[:, None], 128).astype(U8)


def _skips_padding(core: Depthwise | Pool) -> bool:
    """Whether the padding of the first axis adds nothing to a result."""
    return len(core.window.kernel) > 1 and (isinstance(core, Depthwise) or core.op == "max" or core.fill == 0)


@size_cache(maxsize=256)
def _reaches(window: Window, size: int, outputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ranges of taps on the first axis that can lie inside an input; and for each output, its range and which."""
    first, end = window.taps_within(0, outputs, 0, size)
    base = window.kernel[0] + 1
    numbers = first * base + end
    kinds, which = np.unique(numbers, return_inverse=True) if is_fixed(numbers) else (np.arange(base**2), numbers)
    return stacked(np.divmod(kinds, base)), stacked([first, end]), which


def _for_each_line(by_row: np.ndarray, shape: Shape) -> np.ndarray:
    """A table along the first spatial axis, repeated for each line of a result of that shape."""
    idle = offsets((shape[0], math.prod(shape[3:-1])), (0, 0)).reshape((shape[0], 1, math.prod(shape[3:-1]), 1))
    return idle + by_row.reshape((shape[2], 1, by_row.size // shape[2]))


def _pack(w: np.ndarray, ukernel: Microkernel, stack: int, lanes: int) -> np.ndarray:
    """[C, lines, taps] as [C / lanes, stacks, taps, lanes, depth]."""
    channels, lines, taps = w.shape
    whole = np.pad(w.astype(ukernel.right), ((0, -channels % lanes), (0, -lines % stack), (0, 0)))
    words = whole.reshape(-1, lanes, whole.shape[1] // stack, stack, taps).transpose(0, 2, 4, 1, 3)
    return np.pad(words, [(0, 0)] * 4 + [(0, ukernel.depth - stack)])


def _microkernel(layer: Layer, isa: Isa) -> Microkernel:
    dtypes = [tensor.dtype for tensor in layer.inputs]
    return VNNI if dtypes == [U8, I8] and VNNI in microkernels_for(U8, I8, isa) else FLOAT


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    layer, x, lanes = placed.layer, placed.inputs[0], machine.isa.lanes
    core, ukernel = layer.core, _microkernel(layer, machine.isa)
    assert isinstance(core, Depthwise | Pool) and x is not None
    window, channels, length = core.window, layer.shape[1], layer.shape[-1]
    taps = window.kernel[-1] if window.kernel[-1] <= _MOST_UNROLLED_TAPS else 1
    origins, outers = (
        channels_last(window_origins(x, window, layer.shape)),
        math.prod(layer.shape[2:-1]) * layer.shape[0],
    )
    lines = tap_offsets(x, replace(window, kernel=(*window.kernel[:-1], window.kernel[-1] // taps)))
    stack = math.ceil(lines.size / math.ceil(lines.size / ukernel.depth))

    kinds, which = np.array([[0, lines.size]]), offsets((outers,), (0,))
    reaches, lines_read = which[:, None] + kinds, outers * lines.size
    is_rolling = isinstance(core, Depthwise) and rolls(window, ukernel is VNNI)
    if _skips_padding(core) and not is_rolling:
        (kinds, by_row, which), each = _reaches(window, x.shape[2], layer.shape[2]), lines.size // window.kernel[0]
        kinds, reaches, which = kinds * each, *(_for_each_line(part, layer.shape) for part in (by_row * each, which))
        lines_read = (by_row * np.array([-each, each])).sum() * (outers // layer.shape[2])
    arguments: dict[str, Argument] = {"x": origins, "x.outers": offsets_along(origins, 0, -2), "outers": outers}
    arguments |= {"length": length, "channels": channels, "pixel_stride": x.strides[-1]}
    arguments |= {"reaches": reaches, "line_offsets": lines}
    if isinstance(core, Depthwise):
        source = layer.inputs[1].array
        w = source.reshape(channels, -1, taps)
        arguments["weights"] = machine.weights.packed(source, ukernel.name, lambda: _pack(w, ukernel, stack, lanes))
        arguments["weight_rows"] = math.ceil(lines.size / stack) * taps
        if x.dtype in BYTES:  # Only the lines that are read have a zero point to take off.
            by_line = machine.weights.packed(source, "line sums", lambda: w.sum(axis=2, dtype=I64).T)
            sums = np.pad([by_line[low:high].sum(axis=0) for low, high in kinds], ((0, 0), (0, lanes)))
            arguments["starts"] = (sums * -core.zero_point).astype(ukernel.sums)
            arguments["starts.outers"] = which * (channels + lanes)
    if ukernel is VNNI:
        arguments["picks"] = _picks(lanes)
    epilogue = Epilogue.bound(placed, channels_last, len(layer.shape) - 2, arguments)

    op = core.op if isinstance(core, Pool) else "weigh"
    kernel = partial(Sliding, op, x.dtype, ukernel, stack, fixed_or_none(channels), fixed_or_none(x.strides[-1]))
    cycles = length * divide_up(channels, lanes) * (lines_read * taps * 0.7 + outers * epilogue.cycles)

    if is_rolling:
        sizes = int(channels), fixed_or_none(x.strides[-1]), lines.size, taps, window.strides[-1]
        rolling = Rolling(x.dtype, ukernel, stack, *sizes, epilogue)
        return [Launch(rolling, arguments, machine.tasks_for(outers, cycles), cycles)]

    def launch(pixels: int) -> Launch:
        along, shares_lines = (taps, window.strides[-1], window.dilations[-1]), typical(outers) < machine.threads
        tasks = machine.tasks_for(divide_up(length, pixels) if shares_lines else outers, cycles)
        return Launch(kernel(pixels, *along, shares_lines, epilogue), arguments, tasks, cycles)

    most = 14 if machine.isa.registers == 32 else 8 if ukernel is FLOAT else 6
    return launches_by_case(*((holds, partial(launch, pixels)) for holds, pixels in _tile_widths(length, most)))


def _tile_widths(length: int, most: int) -> list[tuple[object, int]]:
    """Each with the condition on which it is the one to take. No tile is longer than the line."""

    def cost(pixels: int) -> int:
        return divide_up(length, pixels) * (2 * pixels + 3)

    if is_fixed(length):
        most = min(length, most)
        return [(True, min(range((most + 1) // 2, most + 1), key=cost))]
    return [((length >= most) & (cost(most) <= cost(most // 2)), most), (length >= most // 2, most // 2), (True, 1)]


def _needs(layer: Layer) -> Needs:
    core, channels = layer.core, 1 - len(layer.shape)
    assert isinstance(core, Depthwise | Pool)
    window = core.window
    if _skips_padding(core) and not (isinstance(core, Depthwise) and rolls(window, layer.inputs[0].dtype == U8)):
        window = replace(window, pads=((0, 0), *window.pads[1:]))
    x = Need(channels, halo=halo_of(window, core.fill if isinstance(core, Pool) else core.zero_point))
    return Needs(channels, (x, None)[: len(layer.inputs)])


def _tactics(layer: Layer, isa: Isa) -> list[str]:
    return [f"window_{VNNI.name}_{isa.name}" if _microkernel(layer, isa) is VNNI else f"window_{isa.name}"]


GENERATOR = KernelGenerator(_needs, _tactics, _launches)
