"""Depthwise convolution and pooling: each channel slides its own window.

A tile is a run of pixels along the last axis, for one vector of channels. Each input is loaded once for all the
outputs of the tile that see it.
"""

import math
from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.convert import convert
from halfstep.backends.cpu.formulas import maximum
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.planner import Planner, only_tactic
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine, channels_last, offsets, offsets_along
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Halo, Strided
from halfstep.layers.kinds import Depthwise, Layer, Pool, Window
from halfstep.layers.tensor import BYTES, F32, I32, I64

_MOST_UNROLLED_TAPS = 13


def halo_of(window: Window, fill: float) -> Halo | None:
    return Halo(((0, 0), (0, 0), *window.pads), fill) if np.any(window.pads) else None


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
    """`taps`, `stride` and `dilation` are along the last axis. The other taps come from a table."""

    op: str
    dtype: np.dtype
    channels: int
    pixel_stride: int
    pixels: int
    taps: int
    stride: int
    dilation: int
    has_start: bool
    epilogue: Epilogue

    @property
    def _sums(self) -> np.dtype:
        """Weighted sums of bytes are exact in float32, where the multiply is quickest."""
        return F32 if self.op == "weigh" or self.dtype not in BYTES else self.dtype if self.op == "max" else I32

    def emit(self, code: KernelCode) -> None:
        width = code.isa.lanes * 4 // self._sums.itemsize
        results = code.stack(self._sums, self.pixels * width)
        for outer in code.my_range("outers"):
            line = code.pointer("x", self.dtype) + code.pointer("x.outers")[outer]
            for wanted in code.range(0, code.number("length"), self.pixels):
                first = wanted.at_most(code.number("length") - self.pixels)  # The last tile overlaps the one before.
                for channel, span in code.spans(self.channels, width):
                    source = line + first * (self.stride * self.pixel_stride) + channel
                    for pixel, total in enumerate(self._tile(code, source, channel, span)):
                        (results + pixel * width).store(total)
                    finisher = self.epilogue.along(code, outer, channel, span)
                    finisher.rows(first, 0, code.value(self.pixels, I64), results, width, self.pixels)

    def _tile(self, code: KernelCode, source: Pointer, channel: Value, span: Span) -> list[Value]:
        lowest = np.iinfo(self.dtype).min if self.dtype in BYTES else -math.inf
        start = code.value(lowest if self.op == "max" else 0, self._sums)
        start = (code.pointer("starts", F32) + channel).load(span) if self.has_start else start.spread(span.width)
        totals = [Variable(start) for _ in range(self.pixels)]
        seen_by: dict[int, list[tuple[Variable, int]]] = {}
        for pixel, total in enumerate(totals):
            for tap in range(self.taps):
                seen_by.setdefault(pixel * self.stride + tap * self.dilation, []).append((total, tap))

        for line in code.range(code.number("lines")):
            inputs = source + code.pointer("line_offsets")[line]
            if self.op == "weigh":
                packed = code.pointer("weights", F32) + line * (self.taps * self.channels) + channel
                weights = [(packed + tap * self.channels).load(span) for tap in range(self.taps)]
            for position, readers in sorted(seen_by.items()):
                x = convert((inputs + position * self.pixel_stride).load(span), self._sums)
                for total, tap in readers:
                    if self.op == "weigh":
                        total.set(x.times_plus(weights[tap], total.get()))
                    else:
                        total.set(maximum(total.get(), x) if self.op == "max" else total.get() + x)
        return [total.get() for total in totals]


def _launch(placed: PlacedLayer, tactic: str, machine: Machine) -> Launch:
    layer, x = placed.layer, placed.inputs[0]
    core = layer.core
    assert isinstance(core, Depthwise | Pool) and x is not None
    window, channels, length = core.window, layer.shape[1], layer.shape[-1]
    taps = window.kernel[-1] if window.kernel[-1] <= _MOST_UNROLLED_TAPS else 1
    origins = channels_last(window_origins(x, window, layer.shape))
    outers, lines = offsets_along(origins, 0, -2), np.ascontiguousarray(tap_offsets(x, window)[::taps])
    arguments: dict[str, Argument] = {"x": origins, "x.outers": outers, "outers": len(outers), "length": length}
    arguments |= {"lines": len(lines), "line_offsets": lines}
    if isinstance(core, Depthwise):
        w = layer.inputs[1].array
        arguments["weights"] = packed = machine.weights.packed(
            w, "depthwise", lambda: w.reshape(channels, -1).T.astype(F32)
        )
        if core.zero_point:
            arguments["starts"] = packed.sum(axis=0) * np.float32(-core.zero_point)
    epilogue = Epilogue.bound(placed, channels_last, len(layer.shape) - 2, arguments)

    most = min(length, 8 if machine.isa.registers == 16 else 14)
    pixels = min(range((most + 1) // 2, most + 1), key=lambda count: math.ceil(length / count) * (count + 1.5))
    op = core.op if isinstance(core, Pool) else "weigh"
    kernel = Sliding(
        op,
        x.dtype,
        channels,
        x.strides[-1],
        pixels,
        taps,
        window.strides[-1],
        window.dilations[-1],
        "starts" in arguments,
        epilogue,
    )
    vectors = len(outers) * length * math.ceil(channels / machine.isa.lanes)
    cycles = vectors * (math.prod(window.kernel) * 0.7 + epilogue.cycles)
    return Launch(kernel, arguments, machine.tasks_for(len(outers), cycles), cycles)


def _needs(layer: Layer) -> Needs:
    core, channels = layer.core, 1 - len(layer.shape)
    assert isinstance(core, Depthwise | Pool)
    x = Need(channels, halo=halo_of(core.window, core.fill if isinstance(core, Pool) else core.zero_point))
    return Needs(channels, (x, None)[: len(layer.inputs)])


PLANNER = Planner(_needs, only_tactic("window"), _launch)
