"""Each rule, on both sides of its limit."""

import numpy as np
import pytest

from halfstep.backends.dla.options import DlaOptions
from halfstep.backends.dla.placement import refused_nodes
from halfstep.backends.dla.rules import RULES
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.shape_ranges import with_ranges
from tests.models import Net


def single(op, shape, *inputs, dtype=np.float32, **attributes):
    """An input that is a tuple stands for weights of that shape."""
    net = Net()
    given = [np.ones(each, np.float32) if isinstance(each, tuple) else each for each in inputs]
    return net.graph(net.node(op, net.input("x", shape, dtype), *given, **attributes))


def conv(kernel=(3, 3), shape=(1, 2, 80, 80), outputs=2, **attributes):
    return single("Conv", shape, (outputs, shape[1], *kernel), **attributes)


def deconv(kernel=(2, 2), group=1, **attributes):
    return single("ConvTranspose", (1, 2, 4, 4), (2, 2 // group, *kernel), group=group, **attributes)


def pool(kernel=8, **attributes):
    return single("MaxPool", (1, 2, 40, 40), kernel_shape=[kernel, 2], **attributes)


def resize(*scales, **attributes):
    return single("Resize", (1, 2, 4, 4), None, np.float32([1, 1, *scales][-4:]), **attributes)


def linear(shape):
    net = Net()
    flat = net.Flatten(net.input("x", shape))
    return net.graph(net.Gemm(flat, np.ones((np.prod(shape[1:]), 2), np.float32)))


def quantised(op, scales, out=None, zero=0, shape=(1, 2, 4, 4), weights=(), **attributes):
    net = Net()

    def rounded(x, scale):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, np.int8(zero)), scale, np.int8(zero))

    inputs = [rounded(net.input(f"x{index}", shape), scale) for index, scale in enumerate(scales)]
    result = net.node(op, *inputs, *weights, **attributes)
    return net.graph(rounded(result, out) if out else result)


def pair(op, **attributes):
    net = Net()
    return net.graph(net.node(op, net.input("x", (1, 2, 4, 4)), net.input("y", (1, 2, 4, 4)), **attributes))


def ranged(most):
    return with_ranges(single("Relu", ("n", 4)), {"x": (1, 4)}, {"x": (most, 4)})


def after_nonzero():
    net = Net()
    return net.graph(net.Relu(net.Cast(net.NonZero(net.input("x", (4,))), to=1)))


def wide_int8(width):
    weights = [np.ones((2, 512, 3, 3), np.float32)]
    return quantised("Conv", [0.1], shape=(1, 512, 3, width), weights=weights)


def int8_weights(zero):
    net = Net()
    weights = net.DequantizeLinear(np.ones((4, 2), np.int8), 0.1, np.int8(zero))
    return net.graph(net.MatMul(net.input("x", (1, 4)), weights))


SLICE = [0], [1]
CASES = [
    ("operator", lambda op: single(op, (1, 2, 4, 4)), "Tanh", "Erf"),
    ("operator", lambda op: single(op, (1, 2, 4, 4)), "Abs", "GlobalAveragePool"),
    ("operator", lambda absorbed: linear((1, 2, 4, 4)) if absorbed else single("Flatten", (1, 2, 4, 4)), True, False),
    ("static-shapes", ranged, 1, 2),
    ("static-shapes", lambda known: single("Relu", (1, 4)) if known else after_nonzero(), True, False),
    ("precision", lambda dtype: single("Abs", (1, 4), dtype=dtype), np.float16, np.int32),
    ("symmetric-scales", lambda zero: quantised("Tanh", [0.1], zero=zero), 0, 1),
    ("symmetric-scales", int8_weights, 0, 1),
    ("constant-weights", lambda fixed: single("MatMul", (1, 4), (4, 4)) if fixed else pair("MatMul"), True, False),
    ("constant-weights", lambda fixed: single("PRelu", (1, 4), (4,)) if fixed else pair("PRelu"), True, False),
    ("two-dimensions", lambda rank: conv((1,) * rank, (1, 2, *[4] * rank)), 2, 3),
    ("two-dimensions", lambda rank: conv((1,) * rank, (1, 2, *[4] * rank)), 2, 1),
    ("batch", lambda batch: single("Relu", (batch, 2)), 4096, 4097),
    ("batch", lambda second: single("Relu", (64, second, 1, 1, 1)), 64, 65),
    ("dimension", lambda width: single("Relu", (1, 1, 1, width)), 8192, 8193),
    ("dimension", lambda outputs: conv((1, 1), (1, 2, 1, 1), outputs), 8192, 8193),
    ("dimension", lambda depth: single("MatMul", (1, depth), (depth, 2)), 8192, 8193),
    ("convolution-kernel", lambda size: conv((1, size)), 32, 33),
    ("convolution-kernel", lambda width: linear((1, 300, 1, width)), 32, 33),
    ("convolution-stride", lambda stride: conv(strides=[1, stride]), 8, 9),
    ("convolution-dilation", lambda dilation: conv(dilations=[1, dilation]), 32, 33),
    ("convolution-padding", lambda pad: conv((1, 32), pads=[0, pad, 0, 0]), 31, 32),
    ("convolution-padding", lambda pad: conv(pads=[0, 0, pad, 0]), 2, 3),
    ("convolution-padding", lambda step: conv(dilations=[1, step], auto_pad="SAME_UPPER"), 2, 3),
    # One bank of weights leaves 15 x 256 entries for three rows, each of 32 x W / 4 in FP16, or half that in INT8.
    ("convolution-buffer", lambda width: conv(shape=(1, 512, 3, width)), 160, 161),
    ("convolution-buffer", wide_int8, 320, 321),
    ("deconvolution-kernel", lambda size: deconv((2, size)), 32, 33),
    ("deconvolution-kernel", lambda size: deconv((size, 1)), 96, 97),
    ("deconvolution-square", lambda size: deconv((size, size)), 22, 23),
    ("deconvolution-square", lambda size: deconv(strides=[size, size]), 22, 23),
    ("deconvolution-padding", lambda pad: deconv(pads=[pad, 0, 0, 0]), 0, 1),
    ("deconvolution-groups", lambda group: deconv(group=group), 1, 2),
    ("deconvolution-dilation", lambda step: deconv(dilations=[1, step]), 1, 2),
    ("pooling-window", pool, 8, 9),
    ("pooling-stride", lambda stride: pool(strides=[stride, 1]), 16, 17),
    ("pooling-padding", lambda pad: pool(pads=[pad, 0, 0, 0]), 7, 8),
    ("pooling-scale", lambda out: quantised("AveragePool", [0.1], out, kernel_shape=[2, 2]), 0.1, 0.2),
    ("clipped-relu", lambda high: single("Clip", (1, 4), 0.0, high), 127.0, 127.5),
    ("clipped-relu", lambda high: single("Clip", (1, 4), 0.0, high), 1.0, 0.9),
    ("clipped-relu", lambda low: single("Clip", (1, 4), low, 6.0), 0.0, -1.0),
    ("comparison", lambda int8: quantised("Less", [0.1, 0.1]) if int8 else pair("Less"), True, False),
    ("concat-axis", lambda axis: pair("Concat", axis=axis), -3, 2),
    ("concat-scale", lambda second: quantised("Concat", [0.1, second], 0.1, axis=1), 0.1, 0.2),
    ("concat-scale", lambda out: quantised("Concat", [0.1, 0.1], out, axis=1), 0.1, 0.2),
    ("lrn-window", lambda size: single("LRN", (1, 16, 2, 2), size=size), 9, 11),
    ("lrn-window", lambda size: single("LRN", (1, 16, 2, 2), size=size), 3, 1),
    ("resize-mode", lambda mode: resize(2, 2, mode=mode), "linear", "cubic"),
    ("resize-axes", lambda factor: resize(2, factor), 1, 1.5),
    ("resize-axes", lambda factor: resize(factor, 2, 2), 1, 2),
    ("resize-nearest", lambda factor: resize(1, factor), 32, 33),
    ("resize-bilinear", lambda factor: resize(factor, 1, mode="linear"), 4, 5),
    ("softmax-axis", lambda size: single("Softmax", (1, 2, size)), 1024, 1025),
    ("softmax-axis", lambda rows: single("Softmax", (1, rows, 2000)), 1, 2),
    ("slice", lambda axis: single("Slice", (2, 2, 4, 4), *SLICE, [axis]), 1, 0),
    ("slice", lambda rank: single("Slice", (2,) * rank, *SLICE, [1]), 4, 3),
]


def refusals(graph, **options):
    return list(refused_nodes(graph, default_shapes(graph), DlaOptions(**options)).values())


@pytest.mark.parametrize(("rule", "make", "inside", "outside"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_on_each_side_of_its_limit(rule, make, inside, outside):
    assert refusals(make(inside)) == []
    assert f"(DLA rule {rule}," in refusals(make(outside))[-1]


@pytest.mark.parametrize("graph", [single("Softmax", (1, 4)), single("Transpose", (1, 2, 3, 4)), pair("Div")])
def test_what_came_with_orin(graph):
    assert refusals(graph, chip="orin") == []
    assert "(DLA rule orin-only," in refusals(graph, chip="xavier")[0]


def test_xavier_divides_by_a_constant():
    assert refusals(single("Div", (1, 4), 3.0), chip="xavier") == []


def test_no_rule_is_untested():
    assert {rule.name for rule in RULES} == {case[0] for case in CASES} | {"orin-only"}
