"""Convolutions.

A transposed convolution becomes ordinary ones, with an output channel for each phase of the stride.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import count_of, divide_up, indices
from halfstep.layers.expression import Expr, load, parameter
from halfstep.layers.kinds import Convolution, Depthwise, Window
from halfstep.layers.tensor import F32, I8, I16, I32, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op
from halfstep.ops.operators.matmul import Operands, integer_operands_of, operands_of
from halfstep.ops.operators.pointwise import before_upsampling, is_pointwise
from halfstep.ops.operators.windows import stated_pads, strides_and_dilations, window_axes, window_count, window_of
from halfstep.ops.types import MaybeShape, MisfitError, PartialShape, Shapes, Sizing, Values, differ, require_equal

_MOST_DEPTHWISE_TAPS = 256  # Kernels may sum bytes in float32, which is exact below 2**24.
_MOST_PHASES = 16


def convolution(b: Builder) -> Value:
    x, w, groups = b.input(0), b.input(1), b.attribute("group", 1)
    require(w.tensor.value is not None, "its weights are not constant")
    require(x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0, "its weights do not fit its input")
    require(tuple(b.attribute("kernel_shape", w.shape[2:])) == w.shape[2:], "its weights do not fit its kernel_shape")
    window, _ = window_of(b, x.shape[2:], w.shape[2:])
    if b.node.op == "ConvInteger":
        return b.result(_convolve(b, integer_operands_of(b, 0, b.constant_input(2)), window, groups, b.shape))
    operands = operands_of(b, x, w, 0)
    may_move = groups == 1 and is_pointwise(window) and operands.x.dtype == operands.weights.dtype == F32
    moved = before_upsampling(b, operands.x, operands.weights.array) if may_move else None
    return b.result(_with_bias(b, moved or _convolve(b, operands, window, groups, b.shape)))


def _per_channel(shape: Shape) -> Shape:
    return (-1, *[1] * (len(shape) - 2))


def _with_bias(b: Builder, sums: Expr, repeats: int = 1) -> Expr:
    bias = b.constant_input(2)
    if bias is None:
        return sums
    require(bias.size * repeats == sums.shape[1], "its bias does not fit its weights")
    return sums + parameter(_for_phases(b, bias, repeats).reshape(_per_channel(sums.shape)))


def _for_phases(b: Builder, per_channel: np.ndarray, phases: int) -> np.ndarray:
    return np.tile(per_channel.reshape(b.attribute("group", 1), -1), phases).ravel()


def _repeat_channels(x: Tensor, times: int) -> Tensor:
    n, channels, *rest = x.shape
    return x.reshape((n, channels, 1, *rest)).expand((n, channels, times, *rest)).reshape((n, channels * times, *rest))


def _convolve(b: Builder, operands: Operands, window: Window, groups: int, shape: Shape) -> Expr:
    x, w, zeros = operands.x, operands.weights, operands.weight_zero
    if groups > 1 and w.shape[1] == 1 and math.prod(window.kernel) <= _MOST_DEPTHWISE_TAPS:
        if zeros is not None:
            stored, offsets = w.array, zeros.astype(I16).reshape(_per_channel((1, *w.shape)))
            w = constant(b.derived.get(("centred", offsets.tobytes()), [stored], lambda: stored - offsets))
        inputs = _repeat_channels(x, w.shape[0] // groups), w
        sums = load(b.layer(Depthwise(window, operands.zero_point), inputs, shape, operands.dtype))
        return operands.scaled(sums, _per_channel(shape))

    core = Convolution(window, groups, operands.zero_point)
    if zeros is None:
        return operands.scaled(load(b.layer(core, (x, w), shape, operands.dtype)), _per_channel(shape))
    # A weight zero point z takes z * sum(x - zero_point) off each result.
    totals = b.layer(core, (x, constant(np.ones((groups, *w.shape[1:]), I8))), (shape[0], groups, *shape[2:]), I32)
    totals = totals if groups == 1 else _repeat_channels(totals, shape[1] // groups)
    sums = load(b.layer(core, (x, w), shape, I32)) - load(totals) * parameter(zeros.reshape(_per_channel(shape)), I32)
    return operands.scaled(sums, _per_channel(shape))


class _Phases(NamedTuple):
    """Phases of a stride that read the same inputs. Position q of phase r is output q * stride + r."""

    phases: range
    shifts: range
    """Position q reads the input at q less each of these."""


def transposed_convolution(b: Builder) -> Value:
    x, w, groups = b.input(0), b.input(1), b.attribute("group", 1)
    require(w.tensor.value is not None, "its weights are not constant")
    require(x.shape[1] == w.shape[0] and w.shape[0] % groups == 0, "its weights do not fit its input")
    rank = len(x.shape) - 2
    strides, dilations = strides_and_dilations(b, rank)
    reach = [(extent - 1) * dilation + 1 for extent, dilation in zip(w.shape[2:], dilations, strict=True)]
    crops = _leading_crops(b, x.shape[2:], reach, strides)
    require(all(crop >= 0 for crop in crops), "its padding is negative")

    operands = operands_of(b, x, w, 1)
    if operands.weight_zero is not None:
        operands = Operands(b.floats(x), b.floats(w))
    # Only the positions that survive the crop are computed.
    positions = [
        indices(crop // stride, divide_up(crop + size, stride) - crop // stride)
        for crop, size, stride in zip(crops, b.shape[2:], strides, strict=True)
    ]
    divide = _phases_together if operands.dtype == I32 or b.abilities.zero_taps else _phases_by_taps
    if b.abilities.channel_vectors and groups > 1 and w.shape[:2] == (groups, 1) and math.prod(strides) <= _MOST_PHASES:
        divide = _phases_apart
    divisions = [divide(*axis) for axis in zip(w.shape[2:], strides, dilations, strict=True)]

    def joined(chosen: tuple[_Phases, ...]) -> Tensor:
        if len(chosen) == rank:
            return _convolve_phases(b, operands, chosen, positions)
        return b.concat([joined((*chosen, each)) for each in divisions[len(chosen)]], 2 + 2 * len(chosen))

    sizes = (count_of(each) * stride for each, stride in zip(positions, strides, strict=True))
    result = joined(()).reshape((x.shape[0], *sizes, b.shape[1])).transpose([0, rank + 1, *range(1, rank + 1)])
    for axis, (crop, stride) in enumerate(zip(crops, strides, strict=True), start=2):
        result = result.slice(axis, indices(crop % stride, b.shape[axis]))
    return plain(result)


def _phases_together(extent: int, stride: int, dilation: int) -> list[_Phases]:
    """A phase gets weights of zero where it has no tap. They cancel any byte, but not an infinity or a NaN."""
    return [_Phases(range(stride), range((extent - 1) * dilation // stride + 1))]


def _phases_by_taps(extent: int, stride: int, dilation: int) -> list[_Phases]:
    shifts, step = [range(0)] * stride, dilation // math.gcd(stride, dilation)
    for tap in range(extent):
        shift, phase = divmod(tap * dilation, stride)
        shifts[phase] = range(shifts[phase].start if shifts[phase] else shift, shift + 1, step)
    alike = (list(phases) for _, phases in itertools.groupby(range(stride), shifts.__getitem__))
    return [_Phases(range(phases[0], phases[-1] + 1), shifts[phases[0]]) for phases in alike]


def _phases_apart(extent: int, stride: int, dilation: int) -> list[_Phases]:
    """For a depthwise layer, whose channels would otherwise be repeated for the phases, and sorted again after it."""
    together = _phases_by_taps(extent, stride, dilation)
    return [_Phases(range(phase, phase + 1), each.shifts) for each in together for phase in each.phases]


def _convolve_phases(b: Builder, operands: Operands, chosen: tuple[_Phases, ...], positions: list[range]) -> Tensor:
    """The results of some phases, as [N, position, phase, position, phase..., groups, M / groups]."""
    x, weights, groups, rank = operands.x, operands.weights.array, b.attribute("group", 1), len(chosen)
    counts, phases = [count_of(each) for each in positions], [len(each.phases) for each in chosen]
    repeats = math.prod(phases)
    shape = (x.shape[0], repeats * b.shape[1], *counts)
    axes = list(zip(chosen, positions, x.shape[2:], strict=True))
    if all(each.shifts and wanted[0] - each.shifts[-1] < size for each, wanted, size in axes):
        pads = []
        for axis, (each, wanted, size) in enumerate(axes, start=2):
            first, last = wanted[0] - each.shifts[-1], wanted[-1] - each.shifts[0]
            x = x.slice(axis, indices(first, size - first)) if first > 0 else x
            pads.append((max(-int(first), 0), max(int(last + 1 - size), 0)))
        geometry = groups, *strides_and_dilations(b, rank), chosen
        split = b.derived.get(("phases", *geometry), [weights], lambda: _weights_of_phases(weights, *geometry))
        scale = None if operands.scale is None else np.tile(operands.scale, groups * repeats)
        operands = replace(operands, x=x, weights=constant(split, operands.weights.name), scale=scale)
        gaps = tuple(each.shifts.step if len(each.shifts) > 1 else 1 for each in chosen)
        sums = _convolve(b, operands, Window(split.shape[2:], (1,) * rank, gaps, tuple(pads)), groups, shape)
    else:
        sums = parameter(np.zeros((1, shape[1], *[1] * rank)))
    result = b.result(_with_bias(b, sums, repeats), shape).tensor
    interleaved = [axis for each in range(rank) for axis in (3 + rank + each, 2 + each)]
    result = result.reshape((shape[0], groups, *phases, weights.shape[1], *counts))
    return result.transpose([0, *interleaved, 1, 2 + rank])


def _leading_crops(b: Builder, sizes: Shape, reach: list[int], strides: Shape) -> list[int]:
    extra = b.attribute("output_padding") or [0] * len(sizes)
    totals = [
        (size - 1) * stride + more + extent - wanted
        for size, stride, more, extent, wanted in zip(sizes, strides, extra, reach, b.shape[2:], strict=True)
    ]
    require(all(total >= 0 for total in totals), "its output is larger than its input gives")
    if b.attribute("output_shape") and b.attribute("auto_pad", "NOTSET") != "SAME_UPPER":
        return [total - total // 2 for total in totals]
    return [before for before, _ in stated_pads(b, totals)]


def _weights_of_phases(
    weights: np.ndarray, groups: int, strides: Shape, dilations: Shape, chosen: tuple[_Phases, ...]
) -> np.ndarray:
    """[C, M / groups, kernel...] as [(groups, phases..., M / groups), C / groups, taps...]."""
    channels = len(weights)
    picked = weights.reshape(groups, channels // groups, *weights.shape[1:])
    for index, (each, stride, dilation) in enumerate(zip(chosen, strides, dilations, strict=True)):
        taps, misses = np.divmod(np.add.outer(each.phases, np.multiply(each.shifts[::-1], stride)), dilation)
        exists = (misses == 0) & (taps < weights.shape[2 + index])
        picked = np.take(picked, np.where(exists, taps, 0), axis=3 + 2 * index)
        picked[(*[slice(None)] * (3 + 2 * index), ~exists)] = 0
    ordered = picked.transpose(0, *range(3, picked.ndim, 2), 2, 1, *range(4, picked.ndim, 2))
    return np.ascontiguousarray(ordered).reshape(-1, channels // groups, *picked.shape[4::2])


def _convolution_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    if shapes[1] is None or result is None:
        return result
    if len(shapes[0]) != len(shapes[1]) or len(shapes[0]) < 3:
        raise MisfitError(f"its input has {len(shapes[0])} axes, and its weights have {len(shapes[1])}")
    if (groups := node.attributes.get("group", 1)) < 1 or (shapes[1][0] or 0) % groups:
        raise MisfitError(f"its weights of {format_shape(shapes[1])} do not divide into {groups} groups")
    per_group = shapes[1][1] and shapes[1][1] * node.attributes.get("group", 1)
    wanted = per_group if node.op == "Conv" else shapes[1][0]
    if differ(shapes[0][1], wanted):
        raise MisfitError(f"its input has {shapes[0][1]} channels, and its weights are for {wanted}")
    if len(shapes) > 2 and shapes[2] is not None and (len(shapes[2]) != 1 or differ(shapes[2][0], result[1])):
        raise MisfitError(f"its bias does not have one value for each of its {result[1]} channels")
    if node.op == "Conv" and not node.attributes.get("auto_pad", "").startswith("SAME"):
        for size, reach, before, after, _ in window_axes(node, shapes[0], shapes[1][2:]):
            if None not in (size, reach) and size + before + after < reach:
                raise MisfitError("its input is smaller than its kernel")
    if node.op == "ConvTranspose" and node.attributes.get("auto_pad", "").startswith("SAME"):
        return _same_transposed(node, shapes, result)
    return result


def _same_transposed(node: Node, shapes: Shapes, result: PartialShape) -> PartialShape:
    """At most the stride times the input's size, to which onnx's rule would add the output padding."""
    if "output_shape" in node.attributes or None in shapes[1]:
        return result
    axes = window_axes(node, shapes[0], shapes[1][2:])
    extras = node.attributes.get("output_padding") or [0] * len(axes)
    sizes = (
        size and (size - 1) * stride + min(stride, reach + extra)
        for (size, reach, _, _, stride), extra in zip(axes, extras, strict=False)
    )
    return (*result[:2], *sizes)


def _convolution_sizes(s: Sizing) -> Shape:
    x, w = s.shapes[:2]
    require_equal(x[1], w[1] * s.attribute("group", 1))
    return x[0], w[0], *(window_count(s.node, *axis) for axis in window_axes(s.node, x, w[2:]))


def _transposed_sizes(s: Sizing) -> Shape:
    x, w = s.shapes[:2]
    require_equal(x[1], w[0])
    axes = window_axes(s.node, x, w[2:])
    sizes = s.attribute("output_shape") or [
        (size - 1) * stride + reach + extra - before - after
        for (size, reach, before, after, stride), extra in zip(
            axes, s.attribute("output_padding") or [0] * len(axes), strict=False
        )
    ]
    shape = x[0], w[1] * s.attribute("group", 1), *sizes
    return _same_transposed(s.node, s.shapes, shape) if s.attribute("auto_pad", "").startswith("SAME") else shape  # type: ignore[return-value]


_convolution = partial(Op, shape_rule=_convolution_shape, has_weights=True, batch_rule=BatchRule.WINDOW, channel_axis=1)

OPS = [
    _convolution("Conv", convolution, size_rule=_convolution_sizes),
    _convolution("ConvTranspose", transposed_convolution, size_rule=_transposed_sizes),
    Op("ConvInteger", convolution, size_rule=_convolution_sizes, batch_rule=BatchRule.WINDOW),
    Op("QLinearConv", batch_rule=BatchRule.WINDOW),
]
