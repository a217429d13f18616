"""Small models whose channels differ in size, as trained ones' do, and whose readers make up for that."""

import numpy as np

from tests.models import Net

SIZES = np.geomspace(1, 1 / 60, 8).astype(np.float32)
SAMPLES, OTHERS = ({"x": each} for each in np.random.default_rng(0).standard_normal((2, 24, 3, 8, 8), np.float32))


def _conv(net, x, inputs, outputs, name, side=3):
    """`inputs` and `outputs` are the sizes of the channels."""
    weight = net.random.standard_normal((len(outputs), len(inputs), side, side)) / np.sqrt(len(inputs)) / side
    weight = (weight * outputs[:, None, None, None] / inputs[:, None, None]).astype(np.float32)
    return net.Conv(x, weight, 0.1 * outputs, pads=[side // 2] * 4, name=name)


def _linear(net, inputs, outputs):
    weight = net.random.standard_normal((len(inputs), len(outputs))) / np.sqrt(len(inputs))
    return (weight * outputs / inputs[:, None]).astype(np.float32)


def _even(count):
    return np.ones(count, np.float32)


def _stem():
    net = Net()
    return net, _conv(net, net.input("x", ["batch", 3, 8, 8]), _even(3), SIZES, "stem")


def residual():
    net, stem = _stem()
    x = net.MaxPool(net.Relu(stem), kernel_shape=[2, 2])
    inner = net.Relu(_conv(net, x, SIZES, SIZES[::-1], "inner"))
    x = net.Relu(net.Add(_conv(net, inner, SIZES[::-1], SIZES, "outer"), x))
    x = net.Relu(net.Add(_conv(net, x, SIZES, SIZES, "main"), _conv(net, x, SIZES, SIZES, "shortcut", 1)))
    pooled = net.Flatten(net.GlobalMaxPool(x))
    return net.model(net.Gemm(pooled, _linear(net, SIZES, _even(20)), name="head", outputs=["y"]))


def mobile():
    net, stem = _stem()
    x = net.LeakyRelu(net.Conv(net.Relu(stem), net.weight(8, 1, 3, 3), group=8, name="inner"))
    weight = _linear(net, SIZES, np.tile(SIZES, 4)).reshape(8, 2, 2, 8).transpose(0, 3, 1, 2)
    x = net.Relu(net.ConvTranspose(x, weight, strides=[2, 2], name="up"))
    return net.model(net.Identity(_conv(net, x, SIZES, _even(4), "head", 1), outputs=["y"]))


def cross_stage():
    net, stem = _stem()

    def silu(x):
        return net.Mul(x, net.Sigmoid(x))

    kept, worked = net.Split(silu(stem), [3, 5], axis=1, outputs=2)
    joined = net.Concat(kept, net.Add(worked, silu(_conv(net, worked, SIZES[3:], SIZES[3:], "inner"))), axis=1)
    larger = net.Resize(joined, None, [1.0, 1.0, 2.0, 2.0])
    return net.model(net.Identity(_conv(net, larger, SIZES, _even(4), "head", 1), outputs=["y"]))


def transformer():
    net = Net()
    tokens = net.Reshape(net.input("x", ["batch", 3, 8, 8]), [0, 24, 8])
    x = net.LayerNormalization(net.MatMul(tokens, net.weight(8, 8), name="stem"), SIZES, 0.1 * SIZES)
    x = net.Relu(net.Add(net.MatMul(x, _linear(net, SIZES, SIZES), name="inner"), 0.1 * SIZES))
    return net.model(net.MatMul(x, _linear(net, SIZES, _even(4)), name="head", outputs=["y"]))


MODELS = {each.__name__: each for each in (residual, mobile, cross_stage, transformer)}
