"""Small models for the tests of whole engines. Each comes with the `Net` that makes its feeds."""

import numpy as np

from tests.models import Net


def classifier():
    net = Net()
    x = net.input("x", ["batch", 3, 8, 8])
    x = net.Relu(net.Conv(x, net.weight(16, 3, 3, 3), net.weight(16), pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Relu(net.Add(net.Conv(x, net.weight(16, 16, 3, 3), pads=[1] * 4), x))
    return net, net.model(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.weight(16, 10), outputs=["y"]))


def embedding():
    net = Net()
    rows = net.Gather(net.weight(4, 32), net.input("ids", ["batch", 5], np.int64))
    return net, net.model(net.Softmax(rows, outputs=["y"]))


def with_segment():
    """One result of the segment goes on to a kernel, and another has a shape that depends on the data."""
    net = Net()
    x = net.Relu(net.input("x", ["batch", 6]))
    return net, net.model(net.Sqrt(net.Asinh(x), outputs=["y"]), net.Unique(x, outputs=["distinct"]))


def linear(width):
    net = Net()
    x = net.input("x", ["batch", width])
    return net, net.model(net.Relu(net.MatMul(x, net.weight(width, width)), outputs=["y"]))
