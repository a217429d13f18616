"""Pooling. Bytes stay bytes through a max, and an average is their integer sum times one multiplier."""

import math
from functools import reduce

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.layers.expression import Expr, cast, load, parameter
from halfstep.layers.kinds import Pool, Window
from halfstep.layers.tensor import BYTES, F32, I32, Tensor
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require
from halfstep.ops.operators.normalization import mean_of, reduced
from halfstep.ops.operators.registry import operator
from halfstep.ops.operators.window import window_of

_WIDEST_IN_ONE_PASS = 25  # Taps. A larger max is cheaper one axis at a time.


@operator("MaxPool")
def max_pool(b: Builder) -> Value:
    require(not b.uses_later_outputs(), "it returns indices")
    x = b.uniform(b.input(0))
    window, _ = window_of(b, x.shape[2:], tuple(b.attribute("kernel_shape")))
    tensor = x.tensor
    fill = np.iinfo(tensor.dtype).min if tensor.dtype in BYTES else -math.inf
    dtype = tensor.dtype if tensor.dtype in BYTES else F32
    for part, shape in _passes(window, x.shape, b.shape):
        tensor = b.layer(Pool("max", part, fill), [tensor], shape, dtype)
    return x.over(b.compute(cast(load(tensor), x.tensor.dtype)))


def _passes(window: Window, start: Shape, end: Shape) -> list[tuple[Window, Shape]]:
    if math.prod(window.kernel) <= _WIDEST_IN_ONE_PASS:
        return [(window, end)]

    def only(axis: int, values: tuple, idle: object) -> tuple:
        return tuple(value if each == axis else idle for each, value in enumerate(values))

    def along(axis: int) -> Window:
        kernel, strides, dilations = (only(axis, part, 1) for part in (window.kernel, window.strides, window.dilations))
        return Window(kernel, strides, dilations, only(axis, window.pads, (0, 0)))

    return [(along(axis), end[: axis + 3] + start[axis + 3 :]) for axis in range(len(window.kernel))]


@operator("AveragePool")
def average_pool(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    window, stated = window_of(b, x.shape[2:], tuple(b.attribute("kernel_shape")))
    if window.kernel == x.shape[2:] and math.prod(b.shape[2:]) == 1 and not np.any(window.pads):
        return b.result(mean_of(b, x, tuple(range(2, len(x.shape)))))
    counted = stated if b.attribute("count_include_pad") else [(0, 0)] * len(stated)
    counts = _counts(window, x.shape[2:], b.shape[2:], counted)
    return b.result(_window_sum(b, x, window) * parameter(1 / (counts if np.ptp(counts) else counts.flat[0])))


def _window_sum(b: Builder, x: Value, window: Window) -> Expr:
    if not x.is_quantized:
        return load(b.layer(Pool("sum", window, 0), [b.floats(x)], b.shape))
    assert x.scale is not None
    sums: Tensor = b.layer(Pool("sum", window, x.zero), [x.tensor], b.shape, I32)
    return cast(load(sums) - parameter(x.zero * math.prod(window.kernel), I32), F32) * parameter(x.scale)


def _counts(window: Window, sizes: Shape, outputs: Shape, counted: list[tuple[int, int]]) -> np.ndarray:
    """How many taps of each window lie on the input, or on padding that counts."""
    along_axes = []
    for axis, (size, (before, after)) in enumerate(zip(sizes, counted, strict=True)):
        starts = np.arange(outputs[axis]) * window.strides[axis] - window.pads[axis][0]
        taps = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        along_axes.append(((taps >= -before) & (taps < size + after)).sum(axis=1))
    return np.maximum(reduce(np.multiply.outer, along_axes), 1)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    axes = tuple(range(2, len(x.shape)))
    if b.node.op == "GlobalMaxPool":
        return b.result(reduced(b, "max", x.expression(), x.shape, axes))
    return b.result(mean_of(b, x, axes))
