"""Convolutions. A transposed one becomes an ordinary one with an output channel for each phase of the stride."""

import math
from dataclasses import replace

import numpy as np

from halfstep.layers.builder import Builder, require
from halfstep.layers.expression import Expr, load, parameter
from halfstep.layers.kinds import Convolution, Depthwise, Window
from halfstep.layers.operators.products import Product, integer_product_of, product_of
from halfstep.layers.operators.registry import operator
from halfstep.layers.operators.window import stated_pads, strides_and_dilations, window_of
from halfstep.layers.tensor import I8, I16, I32, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.model.graph import Shape

_MOST_DEPTHWISE_TAPS = 256  # Kernels may sum bytes in float32, which is exact below 2**24.


@operator("Conv", "ConvInteger")
def convolution(b: Builder) -> Value:
    x, w, groups = b.input(0), b.input(1), b.attribute("group", 1)
    require(w.tensor.value is not None, "its weights are not constant")
    require(x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0, "its weights do not fit its input")
    require(tuple(b.attribute("kernel_shape", w.shape[2:])) == w.shape[2:], "its weights do not fit its kernel_shape")
    window, _ = window_of(b, x.shape[2:], w.shape[2:])
    if b.node.op == "ConvInteger":
        return b.result(_convolve(b, integer_product_of(b, 0, b.constant_input(2)), window, groups, b.shape))
    return b.result(_with_bias(b, _convolve(b, product_of(b, x, w, 0), window, groups, b.shape)))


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


def _convolve(b: Builder, product: Product, window: Window, groups: int, shape: Shape) -> Expr:
    x, w, zeros = product.x, product.weights, product.weight_zero
    if groups > 1 and w.shape[1] == 1 and math.prod(window.kernel) <= _MOST_DEPTHWISE_TAPS:
        if zeros is not None:
            stored, offsets = w.array, zeros.astype(I16).reshape(_per_channel((1, *w.shape)))
            w = constant(b.derived.get(("centred", offsets.tobytes()), [stored], lambda: stored - offsets))
        inputs = _repeat_channels(x, w.shape[0] // groups), w
        sums = load(b.layer(Depthwise(window, product.zero_point), inputs, shape, product.dtype))
        return product.scaled(sums, _per_channel(shape))

    core = Convolution(window, groups, product.zero_point)
    if zeros is None:
        return product.scaled(load(b.layer(core, (x, w), shape, product.dtype)), _per_channel(shape))
    # A weight zero point z takes z * sum(x - zero_point) off each result.
    totals = b.layer(core, (x, constant(np.ones((groups, *w.shape[1:]), I8))), (shape[0], groups, *shape[2:]), I32)
    totals = totals if groups == 1 else _repeat_channels(totals, shape[1] // groups)
    sums = load(b.layer(core, (x, w), shape, I32)) - load(totals) * parameter(zeros.reshape(_per_channel(shape)), I32)
    return product.scaled(sums, _per_channel(shape))


@operator("ConvTranspose")
def transposed_convolution(b: Builder) -> Value:
    x, w, groups = b.input(0), b.input(1), b.attribute("group", 1)
    require(w.tensor.value is not None, "its weights are not constant")
    require(x.shape[1] == w.shape[0] and w.shape[0] % groups == 0, "its weights do not fit its input")
    rank = len(x.shape) - 2
    strides, dilations = strides_and_dilations(b, rank)
    reach = [(extent - 1) * dilation + 1 for extent, dilation in zip(w.shape[2:], dilations, strict=True)]
    crops = _leading_crops(b, x.shape[2:], reach, strides)

    product = product_of(b, x, w, 1)
    if product.weight_zero is not None:
        product = Product(b.floats(x), b.floats(w))
    weights, phases = product.weights.array, math.prod(strides)
    split = b.derived.get(
        ("phases", groups, strides, dilations), [weights], lambda: _phases(weights, groups, strides, dilations)
    )
    scale = None if product.scale is None else np.tile(product.scale, groups * phases)
    product = replace(product, weights=constant(split, w.tensor.name), scale=scale)

    # Position q of phase r is output q * stride + r. Only the positions that survive the crop are computed.
    taps = split.shape[2:]
    firsts = [crop // stride for crop, stride in zip(crops, strides, strict=True)]
    ends = [-(-(crop + size) // stride) for crop, size, stride in zip(crops, b.shape[2:], strides, strict=True)]
    pads = tuple(
        (tap - 1 - first, max(end - size, 0))
        for tap, first, end, size in zip(taps, firsts, ends, x.shape[2:], strict=True)
    )
    require(min(crops) >= 0, "its padding is negative")
    require(min(before for before, _ in pads) >= 0, "its padding is wider than its kernel")
    counts = [end - first for first, end in zip(firsts, ends, strict=True)]
    shape = (x.shape[0], split.shape[0], *counts)
    sums = _convolve(b, product, Window(taps, (1,) * rank, (1,) * rank, pads), groups, shape)
    result = b.result(_with_bias(b, sums, phases), shape).tensor

    interleaved = [0, 1, 2 + rank] + [axis for each in range(rank) for axis in (3 + rank + each, 2 + each)]
    result = result.reshape((x.shape[0], groups, *strides, w.shape[1], *counts)).transpose(interleaved)
    result = result.reshape((*b.shape[:2], *(count * stride for count, stride in zip(counts, strides, strict=True))))
    for axis, (crop, stride) in enumerate(zip(crops, strides, strict=True), start=2):
        result = result.slice(axis, range(crop % stride, crop % stride + b.shape[axis]))
    return plain(result)


def _leading_crops(b: Builder, sizes: Shape, reach: list[int], strides: Shape) -> list[int]:
    extra = b.attribute("output_padding") or [0] * len(sizes)
    totals = [
        (size - 1) * stride + more + extent - wanted
        for size, stride, more, extent, wanted in zip(sizes, strides, extra, reach, b.shape[2:], strict=True)
    ]
    require(min(totals) >= 0, "its output is larger than its input gives")
    if b.attribute("output_shape") and b.attribute("auto_pad", "NOTSET") != "SAME_UPPER":
        return [total - total // 2 for total in totals]
    return [before for before, _ in stated_pads(b, totals)]


def _phases(weights: np.ndarray, groups: int, strides: Shape, dilations: Shape) -> np.ndarray:
    """[C, M / groups, kernel...] as [(groups, phases..., M / groups), C / groups, taps...]."""
    channels, outputs, *kernel = weights.shape
    taps = [
        (extent - 1) * dilation // stride + 1
        for extent, dilation, stride in zip(kernel, dilations, strides, strict=True)
    ]
    spread = np.zeros((channels, outputs, *np.multiply(taps, strides)), weights.dtype)
    spots = (
        slice(0, (extent - 1) * dilation + 1, dilation) for extent, dilation in zip(kernel, dilations, strict=True)
    )
    spread[(slice(None), slice(None), *spots)] = weights
    spread = spread.reshape(
        groups, channels // groups, outputs, *(n for pair in zip(taps, strides, strict=True) for n in pair)
    )
    tap_axes, phase_axes = range(3, spread.ndim, 2), range(4, spread.ndim, 2)
    ordered = np.flip(spread, tuple(tap_axes)).transpose(0, *phase_axes, 2, 1, *tap_axes)
    return np.ascontiguousarray(ordered).reshape(-1, channels // groups, *taps)
