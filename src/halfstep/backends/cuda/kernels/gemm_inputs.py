"""Convolutions and matmuls as GEMMs, and their weights, which are packed with the depth contiguous."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.kernels import stem
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.gemm_operands import PADDING_SPREAD, GemmInputs
from halfstep.backends.cuda.kernels.register_order import RegisterOrder
from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.kernels.tiling import Problem
from halfstep.backends.cuda.launch import Machine, packed
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import is_fixed, round_up
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.kinds import Convolution, Layer, MatMul
from halfstep.layers.tensor import BYTES, F32, I32

_MERGED_CHANNELS = 32


class Packing(NamedTuple):
    """How the columns and the depth of packed weights are arranged."""

    columns: RegisterOrder | None = None
    depth: RegisterOrder | None = None
    pixels: int = 1
    """See `Tiling.pixels`."""


def problem_of(layer: Layer, machine: Machine) -> Problem:
    core, weights = layer.core, layer.inputs[1]
    if isinstance(core, Convolution):
        batch = _groups(layer)
        columns, depth = layer.shape[1] // batch, math.prod(weights.shape[1:]) * core.groups // batch
        if stem.is_stem(layer):
            depth = stem.kernel_rows(layer) * stem.run_length(layer)
        rows = layer.shape[0] * math.prod(layer.shape[2:])
    else:
        batch, columns, depth = math.prod(layer.shape[: _outer_axes(layer)]), layer.shape[-1], weights.shape[-2]
        rows = math.prod(layer.shape[_outer_axes(layer) : -1])
    dot = Dot.of(layer.inputs, machine)
    is_plain = is_linear(layer) and depth * dot.dtype.itemsize % 16 == 0
    can_split = is_plain and isinstance(core, MatMul) and not core.zero_point
    whole = [tensor for tensor in layer.operands + layer.outputs if same(tensor.shape, layer.shape)]
    output_bytes = sum(tensor.dtype.itemsize for tensor in whole)
    can_reorder = weights.value is not None and merged_floats(layer) == 1
    return Problem(batch, rows, columns, depth, dot, output_bytes, is_plain, can_split, can_reorder)


def widened_problem(layer: Layer, machine: Machine, pixels: int) -> Problem | None:
    """With so many neighbouring outputs in each row, if the layer allows it. Zeros would not cancel a float's NaN."""
    core, problem = layer.core, problem_of(layer, machine)
    if not isinstance(core, Convolution) or problem.dot.dtype not in BYTES or not is_one(problem.batch):
        return None
    kernel, stride, dilation = core.window.kernel[-1], core.window.strides[-1], core.window.dilations[-1]
    if not is_fixed(layer.shape[-1]) or layer.shape[-1] % pixels or kernel <= stride or dilation > 1:
        return None
    run, shift = _run_and_shift(layer)
    depth = problem.depth // run * (run + (pixels - 1) * shift)
    return problem._replace(rows=problem.rows // pixels, columns=problem.columns * pixels, depth=depth)


def _run_and_shift(layer: Layer) -> tuple[int, int]:
    """The depth of one row of a convolution's kernel, and how much of it the next output leaves behind."""
    assert isinstance(layer.core, Convolution)
    channels = stem.pixel_length(layer) if stem.is_stem(layer) else layer.inputs[0].shape[1]
    run = stem.run_length(layer) if stem.is_stem(layer) else channels * layer.core.window.kernel[-1]
    return run, channels * layer.core.window.strides[-1]


def is_linear(layer: Layer) -> bool:
    """Whether each row of the result is the same row of the input times one constant matrix."""
    if isinstance(core := layer.core, Convolution):
        return is_pointwise(core) and max(core.window.strides) == 1 and core.groups == 1
    return isinstance(core, MatMul) and layer.inputs[1].value is not None and not _outer_axes(layer)


def is_pointwise(core: Convolution) -> bool:
    return max(core.window.kernel) == 1 and all(same(pads, (0, 0)) for pads in core.window.pads)


def _outer_axes(layer: Layer) -> int:
    """Leading axes count as rows when they all meet the same matrix."""
    return 0 if is_one(math.prod(layer.inputs[1].shape[:-2])) else len(layer.shape) - 2


def _groups(layer: Layer) -> int:
    """Narrow groups are merged, with weights of zero between them."""
    assert isinstance(layer.core, Convolution)
    groups, weights = layer.core.groups, layer.inputs[1]
    most = _MERGED_CHANNELS // weights.shape[1] if weights.dtype == layer.inputs[0].dtype != F32 else 1
    return groups // next((count for count in range(most, 1, -1) if groups % count == 0), 1)


def merged_floats(layer: Layer) -> int:
    """How many groups of floats share a GEMM. The zeros between them do not cancel a NaN, so it checks its sums."""
    core = layer.core
    return core.groups // _groups(layer) if isinstance(core, Convolution) and layer.inputs[0].dtype not in BYTES else 1


def arrangement(layer: Layer, pixels: int = 1) -> Callable[[Strided], Strided]:
    """Gives an epilogue's operand or output the axes of the layer's GEMM."""
    if pixels > 1:
        return lambda place: _side_by_side(_grouped(place.broadcast(layer.shape), 1), pixels)
    if isinstance(layer.core, Convolution):
        return lambda place: _grouped(place.broadcast(layer.shape), _groups(layer))
    return lambda place: place.broadcast(layer.shape)


def _grouped(place: Strided, groups: int) -> Strided:
    """[N, C, ...] as [groups, N, ..., C / groups]."""
    (count, channels, *sizes), (sample, channel, *steps) = place.shape, place.strides
    each = channels // groups
    return place.with_axes((groups, count, *sizes, each), (each * channel, sample, *steps, channel))


def _side_by_side(place: Strided, pixels: int) -> Strided:
    """[..., W, C] as [..., W / pixels, pixels, C]."""
    (*sizes, width, channels), (*steps, step, channel) = place.shape, place.strides
    return place.with_axes((*sizes, width // pixels, pixels, channels), (*steps, step * pixels, step, channel))


def inputs_of(placed: PlacedLayer, machine: Machine, packing: Packing, staged: stem.Staged | None = None) -> GemmInputs:
    """`staged` is the copy that a stem reads in place of its input."""
    if isinstance(placed.layer.core, Convolution):
        problem = widened_problem(placed.layer, machine, packing.pixels) if packing.pixels > 1 else None
        return _convolution_inputs(placed, problem or problem_of(placed.layer, machine), packing, staged)
    layer, (a, b) = placed.layer, placed.inputs
    *leading, depth, columns = layer.inputs[1].shape
    assert a
    outer, correction = _outer_axes(layer), None
    if b is None:
        shape = (*leading, columns, depth)
        b, sums = _packed_weights(layer, shape, packing, lambda: layer.inputs[1].array.swapaxes(-1, -2))
        correction = sums and sums.reshaped((*leading, 1, columns))
    else:
        b = b.transposed([*range(len(leading)), -1, -2])
    b = b.broadcast((*layer.shape[:-2], *b.shape[-2:])) if outer else b.with_axes(b.shape[-2:], b.strides[-2:])
    a = a.broadcast((*layer.shape[:-1], depth))
    return GemmInputs(outer, arrangement(layer), a, b, depth, correction=correction)


def _convolution_inputs(
    placed: PlacedLayer, problem: Problem, packing: Packing, staged: stem.Staged | None
) -> GemmInputs:
    layer, core, x = placed.layer, placed.layer.core, placed.inputs[0]
    assert isinstance(core, Convolution) and x
    array, groups, spatial = layer.inputs[1].array, problem.batch, len(layer.shape) - 2
    taps, pixels = staged.taps if staged else Taps(x, core.window, layer.shape[2:]), packing.pixels
    if pixels > 1:
        taps = _widened_taps(taps, pixels, _run_and_shift(layer)[1] if staged else 0)

    def matrices() -> np.ndarray:
        rows = stem.packed_rows(layer) if staged else _merged(np.moveaxis(array, 1, -1), core.groups, groups)
        return rows if pixels == 1 else _staggered(rows.reshape(len(array), -1), pixels, *_run_and_shift(layer))

    weights, sums = _packed_weights(layer, (groups, problem.columns, problem.depth), packing, matrices)
    length = PADDING_SPREAD + x.shape[1]
    padding = packed(array, core.zero_point, (length,), x.dtype, lambda: np.full(length, core.zero_point, x.dtype))
    return GemmInputs(
        1,
        arrangement(layer, pixels),
        _grouped(taps.corner, groups),
        weights,
        problem.depth,
        None if is_pointwise(core) else taps,
        padding if core.zero_point else None,
        sums and sums.with_axes((layer.shape[1], *[1] * spatial), (1, *[0] * spatial)),
        is_interleaved=True,
        inner=1 + (pixels > 1),
        merged_floats=merged_floats(layer),
    )


def _widened_taps(taps: Taps, pixels: int, longer_runs: int) -> Taps:
    """For so many neighbouring outputs. A stem's runs grow by `longer_runs` for each, in place of its window."""
    x, window, (*outputs, width) = taps
    (*kernel, wide), (*strides, stride) = window.kernel, window.strides
    x = x._replace(shape=(x.shape[0], x.shape[1] + (pixels - 1) * longer_runs, *x.shape[2:]))
    wide += 0 if longer_runs else (pixels - 1) * stride
    return Taps(
        x, replace(window, kernel=(*kernel, wide), strides=(*strides, stride * pixels)), (*outputs, width // pixels)
    )


def _staggered(weights: np.ndarray, pixels: int, run: int, shift: int) -> np.ndarray:
    """Weights [outputs, kernel rows * run] once for each pixel, each time further along a longer run of zeros."""
    rows = weights.reshape(len(weights), -1, run)
    return np.stack([np.pad(rows, ((0, 0), (0, 0), (at * shift, (pixels - 1 - at) * shift))) for at in range(pixels)])


def _merged(weights: np.ndarray, groups: int, fewer: int) -> np.ndarray:
    """Weights [outputs, taps..., inputs] for fewer groups, each of which is block-diagonal."""
    if (count := groups // fewer) == 1:
        return weights
    blocks = weights.reshape(fewer, count, -1, 1, weights.shape[-1])
    return np.where(np.eye(count, dtype=bool)[:, None, :, None], blocks, np.zeros((), weights.dtype))


def _packed_weights(
    layer: Layer, shape: Shape, packing: Packing, matrices: Callable[[], np.ndarray]
) -> tuple[Strided, Strided | None]:
    """The weights as `shape`, [..., columns, depth], and what the zero point adds to each column's sum."""
    core = layer.core
    assert isinstance(core, Convolution | MatMul)
    array, zero_point = layer.inputs[1].array, core.zero_point
    # All that `matrices` depends on. Layers may share weights, and equal sizes do not make their packings equal.
    layout = (core.groups, core.window.strides, core.window.dilations) if isinstance(core, Convolution) else core.kind
    *leading, columns, depth = shape
    sizes = [
        round_up(size, order.width) if order else size
        for size, order in zip(shape[-2:], (packing.columns, packing.depth), strict=True)
    ]
    pitched = (*leading, sizes[0], round_up(sizes[1], 16))

    def pack() -> np.ndarray:
        result = np.zeros(pitched, array.dtype)
        result[..., :columns, :depth] = matrices().reshape(shape)
        if packing.depth:
            result[..., : sizes[1]] = result[..., packing.depth.packing(sizes[1], array.dtype)]
        return result[..., packing.columns.packing(sizes[0]), :] if packing.columns else result

    def correct() -> np.ndarray:
        return matrices().reshape(shape).sum(axis=-1, dtype=I32) * I32.type(-zero_point)

    runs = tuple(order and order.run for order in (packing.columns, packing.depth))
    weights = packed(array, (layout, layer.inputs[0].dtype, packing.pixels, runs), pitched, array.dtype, pack)
    weights = weights.sliced([*map(range, (*leading, *sizes))])
    return weights, packed(array, (layout, zero_point), shape[:-1], I32, correct) if zero_point else None
