"""Convolutions and matmuls as GEMMs, and their weights, which are packed with the depth contiguous."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from halfstep.backends.cuda.kernels import library, stem
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.elementwise import elementwise_launch
from halfstep.backends.cuda.kernels.gemm import PADDING_SPREAD, Gemm, GemmInputs
from halfstep.backends.cuda.kernels.generator import KernelGenerator, channel_axis, most_near_hint
from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.kernels.tiling import Problem, Tiling, tilings, tilings_by_size
from halfstep.backends.cuda.launch import Launch, Machine, packed
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Buffer, Strided, allocate
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import all_indices, round_up, smallest
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Convolution, Layer, MatMul
from halfstep.layers.tensor import I32


def _problem(layer: Layer, machine: Machine) -> Problem:
    core, weights = layer.core, layer.inputs[1]
    if isinstance(core, Convolution):
        batch, columns, depth = core.groups, layer.shape[1] // core.groups, math.prod(weights.shape[1:])
        if stem.is_stem(layer):
            depth = math.prod(core.window.kernel[:-1]) * stem.run_length(layer)
        rows = layer.shape[0] * math.prod(layer.shape[2:])
        is_plain = _is_pointwise(core) and max(core.window.strides) == 1
    else:
        batch, columns, depth = math.prod(layer.shape[: _outer_axes(layer)]), layer.shape[-1], weights.shape[-2]
        rows, is_plain = math.prod(layer.shape[_outer_axes(layer) : -1]), weights.value is not None
    dot = Dot.of(layer.inputs, machine)
    is_plain = is_plain and is_one(batch) and depth * dot.dtype.itemsize % 16 == 0
    can_split = is_plain and isinstance(core, MatMul) and not core.zero_point
    whole = [tensor for tensor in layer.operands + layer.outputs if same(tensor.shape, layer.shape)]
    return Problem(
        batch, rows, columns, depth, dot, sum(tensor.dtype.itemsize for tensor in whole), is_plain, can_split
    )


def _is_pointwise(core: Convolution) -> bool:
    return max(core.window.kernel) == 1 and all(same(pads, (0, 0)) for pads in core.window.pads)


def _outer_axes(layer: Layer) -> int:
    """Leading axes count as rows when they all meet the same matrix."""
    return 0 if is_one(math.prod(layer.inputs[1].shape[:-2])) else len(layer.shape) - 2


def _packed_weights(layer: Layer, shape: Shape, matrices: Callable[[], np.ndarray]) -> tuple[Strided, Strided | None]:
    """The weights as `shape`, [..., columns, depth], and what the zero point adds to each column's sum."""
    assert isinstance(layer.core, Convolution | MatMul)
    array, zero_point, layout = layer.inputs[1].array, layer.core.zero_point, (layer.core.kind, stem.is_stem(layer))
    pitched = (*shape[:-1], round_up(shape[-1], 16))

    def pack() -> np.ndarray:
        result = np.zeros(pitched, array.dtype)
        result[..., : shape[-1]] = matrices().reshape(shape)
        return result

    def correct() -> np.ndarray:
        return matrices().reshape(shape).sum(axis=-1, dtype=I32) * I32.type(-zero_point)

    weights = packed(array, layout, pitched, array.dtype, pack).sliced([*map(range, shape)])
    return weights, packed(array, (layout, zero_point), shape[:-1], I32, correct) if zero_point else None


def _matmul_launches(placed: PlacedLayer, tiling: Tiling, machine: Machine) -> list[Launch]:
    layer, (a, b) = placed.layer, placed.inputs
    *leading, depth, columns = layer.inputs[1].shape
    assert a
    outer, correction = _outer_axes(layer), None
    if b is None:
        b, sums = _packed_weights(layer, (*leading, columns, depth), lambda: layer.inputs[1].array.swapaxes(-1, -2))
        correction = sums and sums.reshaped((*leading, 1, columns))
    else:
        b = b.transposed([*range(len(leading)), -1, -2])
    b = b.broadcast((*layer.shape[:-2], columns, depth)) if outer else b.with_axes(b.shape[-2:], b.strides[-2:])
    a = a.broadcast((*layer.shape[:-1], depth))
    inputs = GemmInputs(outer, lambda place: place.broadcast(layer.shape), a, b, correction=correction)
    if tiling.splits > 1:
        return _split_launches(placed, inputs, tiling, machine)
    return [Gemm(placed, inputs, tiling, machine).launch()]


def _split_launches(placed: PlacedLayer, inputs: GemmInputs, tiling: Tiling, machine: Machine) -> list[Launch]:
    """Each share of the depth writes its sums to columns of its own. Only sizes near the tuned one are ever split."""
    *rows, columns = placed.layer.shape
    shape, dtype = (*rows, tiling.splits * columns), Dot.of(placed.layer.inputs, machine).sum_dtype
    sums = allocate(shape, dtype, tuple(range(len(shape))))
    most_rows = most_near_hint(math.prod(rows), tiling.rows)
    sums = sums._replace(buffer=Buffer(dtype, smallest(math.prod(rows), most_rows) * shape[-1]))
    bare = replace(placed.layer, shape=shape, epilogue=Formula((Step("core", (), dtype),), (0,)), operands=())
    gemm = Gemm(
        PlacedLayer(bare, placed.inputs, (), (sums,)), replace(inputs, arrange=lambda place: place), tiling, machine
    )
    shares = (sums.sliced([*map(all_indices, rows), range(at, at + columns)]) for at in range(0, shape[-1], columns))
    return [gemm.launch(), elementwise_launch(placed, machine, *shares)]


def convolution_launches(
    placed: PlacedLayer, tiling: Tiling, machine: Machine, staged: stem.Staged | None = None
) -> list[Launch]:
    """`staged` is the copy that a stem reads in place of its input."""
    layer, core, x = placed.layer, placed.layer.core, placed.inputs[0]
    assert isinstance(core, Convolution) and x
    array, problem = layer.inputs[1].array, _problem(layer, machine)
    taps = staged.taps if staged else Taps(x, core.window, layer.shape[2:])
    weights, sums = _packed_weights(
        layer,
        (core.groups, problem.columns, problem.depth),
        lambda: stem.packed_rows(layer) if staged else np.moveaxis(array, 1, -1),
    )

    def grouped(place: Strided) -> Strided:
        """[N, C, ...] as [groups, N, ..., C / groups]."""
        (count, channels, *sizes), (sample, channel, *steps) = place.shape, place.strides
        each = channels // core.groups
        return place.with_axes((core.groups, count, *sizes, each), (each * channel, sample, *steps, channel))

    length = PADDING_SPREAD + x.shape[1]
    padding = packed(array, core.zero_point, (length,), x.dtype, lambda: np.full(length, core.zero_point, x.dtype))
    inputs = GemmInputs(
        1,
        lambda place: grouped(place.broadcast(layer.shape)),
        grouped(taps.corner),
        weights,
        None if _is_pointwise(core) else taps,
        padding if core.zero_point else None,
        sums and sums.reshaped((layer.shape[1], *[1] * (len(layer.shape) - 2))),
    )
    return [Gemm(placed, inputs, tiling, machine).launch()]


def _convolution_needs(layer: Layer) -> Needs:
    return Needs(channel_axis(layer), (Need() if stem.is_stem(layer) else Need(channel_axis(layer)), None))


def _matmul_needs(layer: Layer) -> Needs:
    return Needs(-1, (Need(-1), Need() if layer.inputs[1].value is None else None))


def _tactics(layer: Layer, machine: Machine) -> dict[str, Tiling | None]:
    return {**tilings(_problem(layer, machine), machine.hardware), **dict.fromkeys(library.tactics(layer, machine))}


def _ranges(layer: Layer, tuned: Tiling | None, machine: Machine) -> list[tuple[Any, Tiling]]:
    return tilings_by_size(_problem(layer, machine), tuned, machine.hardware)


CONVOLUTION_GENERATOR = KernelGenerator(_convolution_needs, _tactics, convolution_launches, _ranges)
MATMUL_GENERATOR = KernelGenerator(_matmul_needs, _tactics, _matmul_launches, _ranges)
