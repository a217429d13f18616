"""Resizing by tables of taps, with vectors along an axis that is left alone."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.launch import (
    Argument,
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    fixed_or_none,
    only_tactic,
)
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import arange, divide_up
from halfstep.layers.kinds import Layer, Resample
from halfstep.layers.tensor import F32, I64
from halfstep.ops.operators.resize import Taps


@dataclass(frozen=True)
class Interpolate:
    """An output sums line taps (all the axes but the last, combined) times pixel taps (the last)."""

    dtype: np.dtype
    lanes: int | None
    line_taps: int
    pixel_taps: int
    nearest: bool
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        x = code.pointer("x", self.dtype)
        is_copy = len(self.epilogue.formula.steps) == 1
        width = code.isa.lanes * (4 // min(self.dtype.itemsize, 4) if self.nearest and is_copy else 1)
        for outer in code.my_range("outers"):
            lines = [(x + offset, weight) for offset, weight in _taps(code, "line", outer, self.line_taps)]
            for row in code.range(code.number("length")):
                pixels = _taps(code, "pixel", row, self.pixel_taps)
                for lane, span in code.spans(code.size("lanes", self.lanes), width):
                    self.epilogue.along(code, outer, lane, span).row(row, self._sample(lines, pixels, lane, span))

    def _sample(
        self, lines: list[tuple[Pointer, Value]], pixels: list[tuple[Value, Value]], lane: Value, span: Span
    ) -> Value:
        if self.nearest:
            return (lines[0][0] + pixels[0][0] + lane).load(span)
        along_lines = [
            (
                _weighted([(convert((line + offset + lane).load(span), F32), weight) for offset, weight in pixels]),
                line_weight,
            )
            for line, line_weight in lines
        ]
        return _weighted(along_lines)


def _weighted(terms: list[tuple[Value, Value]]) -> Value:
    return reduce(lambda total, term: term[0].times_plus(term[1], total), terms[1:], terms[0][0] * terms[0][1])


def _taps(code: KernelCode, name: str, index: Value, count: int) -> list[tuple[Value, Value]]:
    tables = code.pointer(f"{name}.offsets") + index * count, code.pointer(f"{name}.weights", F32) + index * count
    return [(tables[0][tap], tables[1][tap]) for tap in range(count)]


def _lane_axis(layer: Layer) -> int:
    """The channels, if they are left alone."""
    assert isinstance(layer.core, Resample)
    untouched = [axis for axis in range(len(layer.shape)) if axis not in layer.core.axes]
    return 1 if 1 in untouched and untouched[-1] < layer.core.axes[-1] else untouched[-1]


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    layer, x, lane = placed.layer, placed.inputs[0], _lane_axis(placed.layer)
    assert isinstance(layer.core, Resample) and x is not None
    given = dict(zip(layer.core.axes, zip(layer.inputs[1::2], layer.inputs[2::2], strict=True), strict=True))
    order = [axis for axis in range(len(x.shape)) if axis != lane]

    def taps_of(axis: int) -> tuple[np.ndarray, np.ndarray]:
        places, weights = (each.array for each in given[axis]) if axis in given else Taps.nearest(arange(x.shape[axis]))
        return places * x.strides[axis], weights.astype(F32)

    offsets, weights = np.zeros((1, 1), I64), np.ones((1, 1), F32)
    for more_offsets, more_weights in map(taps_of, order[:-1]):
        shape = offsets.shape[0] * more_offsets.shape[0], offsets.shape[1] * more_offsets.shape[1]
        offsets = (offsets[:, None, :, None] + more_offsets[:, None, :]).reshape(shape)
        weights = (weights[:, None, :, None] * more_weights[:, None, :]).reshape(shape).astype(F32)
    pixel_offsets, pixel_weights = taps_of(order[-1])
    (outers, line_taps), (length, pixel_taps), lanes = offsets.shape, pixel_offsets.shape, x.shape[lane]
    arguments: dict[str, Argument] = {"x": x, "outers": outers, "length": length, "lanes": lanes}
    arguments |= {
        "line.offsets": offsets,
        "line.weights": weights,
        "pixel.offsets": pixel_offsets,
        "pixel.weights": pixel_weights,
    }
    epilogue = Epilogue.bound(placed, lambda place: place.transposed([*order, lane]), len(order) - 1, arguments)
    kernel = Interpolate(x.dtype, fixed_or_none(lanes), line_taps, pixel_taps, layer.core.nearest, epilogue)
    vectors = outers * length * divide_up(lanes, machine.isa.lanes)
    cycles = vectors * (kernel.line_taps * kernel.pixel_taps + epilogue.cycles)
    return [Launch(kernel, arguments, machine.tasks_for(outers, cycles), cycles)]


def _needs(layer: Layer) -> Needs:
    axis = _lane_axis(layer) - len(layer.shape)
    return Needs(axis, (Need(axis), *[None] * (len(layer.inputs) - 1)))


GENERATOR = KernelGenerator(_needs, only_tactic("resample"), _launches)
