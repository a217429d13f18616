"""Narrow models of any depth, to see how a build grows with it."""

import numpy as np

from tests.models import Net


def residual(layers):
    net = Net()
    x = net.input("x", ["batch", 8, 6, 6])
    for _ in range(layers // 2):
        branch = net.Relu(net.Conv(x, net.weight(8, 8, 3, 3), pads=[1] * 4))
        branch = net.Conv(branch, net.weight(8, 8, 1, 1))
        ones = np.ones(8, np.float32)
        x = net.Relu(net.Add(x, net.BatchNormalization(branch, ones / 100, ones * 0, ones * 0, ones)))
    return net, x


def transformer(layers):
    """Spelled out, as exporters write it."""
    net = Net()
    x, ones = net.input("x", ["batch", 8, 32]), np.ones(32, np.float32)
    for _ in range(layers // 10):
        centred = net.Sub(x, net.ReduceMean(x, [-1]))
        normal = net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5)))
        normal = net.Add(net.Mul(normal, ones * 2), ones)
        split = net.Concat(net.Slice(net.Shape(x), [0], [2]), [2, 16], axis=0)
        q, k, v = (
            net.Transpose(net.Reshape(net.MatMul(normal, net.weight(32, 32)), split), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = net.MatMul(net.Softmax(net.Div(net.MatMul(q, k), 4.0)), v)
        joined = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), net.Shape(x))
        x = net.Add(x, net.MatMul(joined, net.weight(32, 32)))
        wide = net.MatMul(net.LayerNormalization(x, ones), net.weight(32, 64))
        wide = net.Mul(net.Mul(wide, 0.5), net.Add(net.Erf(net.Div(wide, 2**0.5)), 1.0))
        x = net.Add(x, net.MatMul(wide, net.weight(64, 32)))
    return net, x


def branches(layers):
    """All of them are live at once."""
    net = Net()
    x = net.input("x", ["batch", 8, 6, 6])
    results = [net.Relu(net.Conv(x, net.weight(8, 8, 1, 1))) for _ in range(layers)]
    return net, net.GlobalAveragePool(net.Concat(*results, axis=1))


def skips(layers):
    """A U-Net's long connections."""
    net = Net()
    down = [net.input("x", ["batch", 8, 6, 6])]
    for _ in range(layers // 2):
        down.append(net.Tanh(net.Conv(down[-1], net.weight(8, 8, 1, 1))))
    x = down.pop()
    for earlier in reversed(down):
        x = net.Tanh(net.Conv(net.Concat(x, earlier, axis=1), net.weight(8, 16, 1, 1)))
    return net, x


def pointwise(layers):
    """Nothing but what fuses."""
    net = Net()
    x = net.input("x", ["batch", 32])
    for _ in range(layers // 2):
        x = net.Tanh(net.Add(x, net.weight(32)))
    return net, x


def mixed(layers):
    """Every other layer is a segment for ONNX Runtime."""
    net = Net()
    x = net.input("x", ["batch", 32])
    for _ in range(layers // 2):
        x = net.Atan(net.MatMul(x, net.weight(32, 32)))
    return net, x


SHAPES = {each.__name__: each for each in (residual, transformer, branches, skips, pointwise, mixed)}
