"""Pooling. Bytes stay bytes through a max, and an average is their integer sum times one multiplier."""

import math
from functools import partial
from itertools import chain

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.sizes.arithmetic import always, is_fixed, largest
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import Expr, cast, load, parameter
from halfstep.layers.kinds import Pool, Window
from halfstep.layers.tensor import BYTES, F32, I32, Tensor
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.operators.normalization import mean_of, reduced
from halfstep.ops.operators.pointwise import convolve_pointwise, linear_behind, with_bias
from halfstep.ops.operators.windows import window_axes, window_count, window_of
from halfstep.ops.types import MaybeShape, Shapes, Sizing, Values

_WIDEST_IN_ONE_PASS = 25  # Taps. A larger max is cheaper one axis at a time.
_FEWEST_FILTERS = 32  # With fewer, a convolution costs no more than pooling its input.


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


def average_pool(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    window, stated = window_of(b, x.shape[2:], tuple(b.attribute("kernel_shape")))
    # A mean rounds its multiplier in another way, so bytes take it at every size that is one window.
    is_one_window = window.kernel == x.shape[2:] if x.is_quantized else same(window.kernel, x.shape[2:])
    if is_one_window and math.prod(b.shape[2:]) == 1 and not np.any(window.pads):
        return b.result(mean_of(b, x, tuple(range(2, len(x.shape)))))
    if pooled_first := _before_convolution(b, x, window):
        return b.result(pooled_first)
    counted = stated if b.attribute("count_include_pad") else [(0, 0)] * len(stated)
    return b.result(_window_sum(b, x, window) * parameter(1 / _counts(window, x.shape[2:], b.shape[2:], counted)))


def _before_convolution(b: Builder, x: Value, window: Window) -> Expr | None:
    """The average of a 1x1 convolution that nothing else reads, as the convolution of its input's average."""
    name = b.node.inputs[0]
    is_only_reader = len(b.graph.consumers[name]) == 1 and name not in b.graph.output_names
    if not (b.abilities.moves_products and is_only_reader and window.is_unpadded and math.prod(window.strides) > 1):
        return None
    linear = linear_behind(b, x.tensor) if x.is_plain and x.tensor.source is None else None
    if linear is None or len(linear.weights) < _FEWEST_FILTERS:
        return None
    sums = b.layer(Pool("sum", window, 0), [linear.source], (*linear.source.shape[:2], *b.shape[2:]))
    means = b.compute(load(sums) * parameter(1 / math.prod(window.kernel)))
    return with_bias(convolve_pointwise(b, means, linear.weights), linear.bias)


def _window_sum(b: Builder, x: Value, window: Window) -> Expr:
    if not x.is_quantized:
        return load(b.layer(Pool("sum", window, 0), [b.floats(x)], b.shape))
    assert x.scale is not None
    sums: Tensor = b.layer(Pool("sum", window, x.zero), [x.tensor], b.shape, I32)
    return cast(load(sums) - parameter(x.zero * math.prod(window.kernel), I32), F32) * parameter(x.scale)


def _counts(window: Window, sizes: Shape, outputs: Shape, counted: list[tuple[int, int]]) -> np.ndarray | int:
    """How many taps of each window lie on the input, or on padding that counts. One number, if all have as many."""
    sides = zip(chain(*window.pads), chain(*counted), strict=True)
    if all(always(pad <= most) for pad, most in sides):
        return math.prod(window.kernel)
    counts = np.ones((), int)
    for axis, (size, (before, after)) in enumerate(zip(sizes, counted, strict=True)):
        first, end = window.taps_within(axis, outputs[axis], -before, size + after)
        counts = counts.reshape((*counts.shape, 1)) * (end - first)
    counts = largest(counts, 1)
    return counts.flat[0] if is_fixed(counts) and not np.ptp(counts) else counts


def global_pool(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    axes = tuple(range(2, len(x.shape)))
    if b.node.op == "GlobalMaxPool":
        return b.result(reduced(b, "max", x.expression(), x.shape, axes))
    return b.result(mean_of(b, x, axes))


def _pool_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    """A window that would start in the padding is dropped, which onnx's rule does only from opset 22."""
    if result is None or not node.attributes.get("ceil_mode"):
        return result
    axes = window_axes(node, shapes[0], node.attributes["kernel_shape"])
    return (*result[:2], *(None if axis[0] is None else window_count(node, *axis) for axis in axes))


def _pool_sizes(s: Sizing) -> list[Shape]:
    def count(size: int, reach: int, before: int, after: int, stride: int) -> int:
        """For an input that is smaller than the window, onnx's rule rounds towards zero."""
        rounds_down = not s.attribute("ceil_mode") and not s.attribute("auto_pad", "").startswith("SAME")
        if rounds_down and (missing := reach - before - size - after) > 0:
            return 1 - missing // stride
        return window_count(s.node, size, reach, before, after, stride)

    axes = window_axes(s.node, s.shapes[0], s.attribute("kernel_shape"))
    return [(*s.shapes[0][:2], *(count(*axis) for axis in axes))] * len(s.node.outputs)


def _max_pool_role(graph: Graph, node: Node) -> Role:
    return Role.OTHER if any(node.outputs[1:]) else Role.MOVE


_pool = partial(Op, shape_rule=_pool_shape, size_rule=_pool_sizes, batch_rule=BatchRule.WINDOW, channel_axis=1)
_global_pool = partial(Op, batch_rule=BatchRule.FIRST_AXIS, channel_axis=1)

OPS = [
    _pool("AveragePool", average_pool, role=Role.AVERAGE),
    _pool("LpPool"),
    _pool("MaxPool", max_pool, role=_max_pool_role),
    _global_pool("GlobalAveragePool", global_pool, role=Role.AVERAGE),
    _global_pool("GlobalLpPool"),
    _global_pool("GlobalMaxPool", global_pool, role=Role.MOVE),
]
