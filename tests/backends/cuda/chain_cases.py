"""Layers that one kernel can run together. Widths are off the tiles, so that every mask is needed."""

from functools import cache, partial

import numpy as np

from halfstep.layers.tensor import BF16, F16, F32, I8
from tests.backends.cases import Case
from tests.backends.cuda.cases import fp8_weights, in_fp8

_SAME = {"pads": [1, 1, 1, 1]}


def stored(c, x, dtype, zero=-128):
    narrow = c.narrowed(x, dtype, zero)
    return c.DequantizeLinear(narrow, 0.02, I8.type(zero)) if dtype == I8 else c.to(narrow, F32)


def convolved(c, x, inputs, outputs, dtype, side=1, **attributes):
    weights = c.weights((outputs, inputs // attributes.get("group", 1), side, side), dtype)
    return c.Conv(x, weights, c.weight(outputs), **attributes)


def mlp(c, dtype, width=48, hidden=160):
    x = c.activation((2, 75, width), dtype, 5)
    y = stored(c, c.Relu(c.Add(c.MatMul(x, c.weights((width, hidden), dtype, 1)), c.weight(hidden))), dtype)
    c.keep(c.narrowed(c.Add(c.MatMul(y, c.weights((hidden, width), dtype, 1)), x), dtype, 3))


def mlp_fp8(c):
    y = in_fp8(c, c.Relu(c.MatMul(in_fp8(c, c.floats(2, 40, 64, dtype=F16)), fp8_weights(c, (64, 144), 1))))
    c.keep(c.to(c.MatMul(y, fp8_weights(c, (144, 32), 1)), F16))


def bottleneck(c, dtype):
    """The wide tensor in the middle has a second reader, so it is stored too."""
    y = stored(c, c.Relu(convolved(c, c.activation((2, 16, 13, 11), dtype, -128), 16, 24, dtype, 3, **_SAME)), dtype)
    y = stored(c, c.Relu(c.Add(convolved(c, y, 24, 144, dtype), c.activation((2, 144, 13, 11), dtype, 9))), dtype)
    c.keep(
        c.narrowed(convolved(c, y, 144, 32, dtype), dtype, 7),
        c.narrowed(c.Transpose(y, perm=[0, 2, 3, 1]), dtype, -128),
    )


def shortcut(c, dtype, width):
    main = stored(c, convolved(c, c.activation((2, 24, 9, 8), dtype, -128), 24, 144, dtype), dtype, 6)
    projected = convolved(c, c.activation((2, width, 18, 15), dtype, 3), width, 144, dtype, strides=[2, 2])
    c.keep(c.narrowed(c.Relu(c.Add(projected, main)), dtype, -128))


def excitation(c, dtype):
    y = stored(c, c.Relu(convolved(c, c.activation((3, 200, 1, 1), dtype, 4), 200, 10, dtype)), dtype)
    c.keep(convolved(c, y, 10, 200, dtype))


def gated(c, dtype):
    x = c.Mul(c.activation((3, 72, 7, 10), dtype, 6), c.array(c.random.random((3, 72, 1, 1), F32), batched=True))
    c.keep(c.narrowed(convolved(c, stored(c, x, dtype, -9), 72, 80, dtype), dtype, 2))


def separable(c, dtype, stride):
    x = c.activation((2, 40, 9, 12), dtype, -7)
    y = stored(c, c.Relu(convolved(c, x, 40, 40, dtype, 3, group=40, strides=[stride] * 2, **_SAME)), dtype)
    c.keep(c.narrowed(convolved(c, y, 40, 24, dtype), dtype, 1))


def pooled_stem(c, dtype, side, **pool):
    y = convolved(c, c.activation((2, 3, 37, 22), dtype, 4), 3, 24, dtype, side, strides=[2, 2], pads=[side // 2] * 4)
    c.keep(c.narrowed(c.MaxPool(stored(c, c.Relu(y), dtype), strides=[2, 2], **pool), dtype, -128))


_BOTH = {
    "mlp": mlp,
    "bottleneck": bottleneck,
    "shortcut": partial(shortcut, width=40),
    "shortcut-deep": partial(shortcut, width=528),
    "excitation": excitation,
    "gated": gated,
    "separable": partial(separable, stride=1),
    "separable-strided": partial(separable, stride=2),
    "pooled-stem": partial(pooled_stem, side=7, kernel_shape=[3, 3], **_SAME),
    "pooled-stem-ceiling": partial(pooled_stem, side=3, kernel_shape=[2, 2], ceil_mode=1),
}
BUILDERS = {
    f"{name}-{np.dtype(dtype)}": partial(build, dtype=dtype) for name, build in _BOTH.items() for dtype in (F16, I8)
}
BUILDERS |= {"mlp-bfloat16": partial(mlp, dtype=BF16, width=24, hidden=72), "mlp-fp8": mlp_fp8}


@cache
def case_named(name):
    case = Case()
    BUILDERS[name](case)
    return case, case.graph(*case.outputs)
