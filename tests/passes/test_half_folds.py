"""Folding loses nothing in a float16 or bfloat16 model."""

import ml_dtypes
import numpy as np
import pytest

from tests.engines import engine_of, kinds_of, network_of
from tests.models import Net, relative_error

halves = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def assert_rounded_once(net, y, feed, exact):
    found = engine_of(net.model(y)).run(feed)[y]
    assert relative_error(found, exact) <= 1.1 * relative_error(exact.astype(found.dtype), exact)


def pointwise(dtype, weight_size, input_size):
    net = Net(opset=22)
    weight = (net.random.standard_normal((8, 8, 1, 1)) * weight_size).astype(dtype)
    x = (net.random.standard_normal((1, 8, 8, 8)) * input_size).astype(dtype)
    sums = np.einsum("oi,nihw->nohw", weight[:, :, 0, 0].astype(float), x.astype(float))
    return net, net.Conv(net.input("x", x.shape, dtype), weight), {"x": x}, sums


@halves
@pytest.mark.parametrize(("op", "number"), [("Mul", 2.0**-15), ("Mul", 1.37), ("Div", 30_000), ("Div", 3)])
def test_a_factor_after_a_convolution(dtype, op, number):
    net, result, feed, sums = pointwise(dtype, 0.02, 10_000)
    number = np.array(number, dtype)
    exact = sums * float(number) if op == "Mul" else sums / float(number)
    assert_rounded_once(net, net.node(op, result, number), feed, exact)


@halves
def test_shifts_that_cancel(dtype):
    net, result, feed, sums = pointwise(dtype, 0.02, 1)
    for shift in (0.3, 16, -16):
        result = net.Add(result, np.array(shift, dtype))
    assert_rounded_once(net, result, feed, sums + float(np.array(0.3, dtype)))


@halves
def test_a_batch_norm_is_exact_and_still_joins_its_convolution(dtype):
    net, result, feed, sums = pointwise(dtype, 0.02, 10_000)
    parts = [(net.random.uniform(1, 2, 8) * size).astype(dtype) for size in (0.002, 0.001, 100, 30_000)]
    gain, shift, mean, variance = (part.astype(float).reshape(8, 1, 1) for part in parts)
    y = net.Relu(net.BatchNormalization(result, *parts))
    assert_rounded_once(net, y, feed, np.maximum((sums - mean) / np.sqrt(variance + 1e-5) * gain + shift, 0))
    assert kinds_of(network_of(net.graph(y))) == ["convolution"]


def test_an_exact_fold_is_still_made():
    net, result, _, _ = pointwise(np.float16, 1, 1)
    assert [node.op for node in net.graph(net.Add(net.Mul(result, np.float16(2)), np.float16(0.1))).nodes] == ["Conv"]


def test_two_scales_of_a_layer_norm():
    net, small, large = Net(), np.full(16, 3e-4, np.float16), np.float16(30_000)
    y = net.Mul(net.Mul(net.LayerNormalization(net.input("x", [8, 16], np.float16), small), small), large)
    feed = net.feed()
    x = feed["x"].astype(float)
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    assert_rounded_once(net, y, feed, unit * float(small[0]) ** 2 * float(large))


@pytest.mark.parametrize(("alpha", "size"), [(3e-7, 100), (1e6, 0.003)])
def test_a_fused_products_factor_may_lie_outside_float16(alpha, size):
    net = Net()
    x, weight = (net.random.standard_normal((2, 8, 8)) * size).astype(np.float16)
    y = net.FusedMatMul(net.input("x", [8, 8], np.float16), weight, alpha=alpha, domain="com.microsoft")
    assert (
        relative_error(engine_of(net.model(y)).run({"x": x})[y], x.astype(float) @ weight.astype(float) * alpha) < 1e-3
    )


@halves
@pytest.mark.parametrize(("op", "last"), [("ReduceSum", 4096), ("ReduceMean", 1), ("CumSum", 4096)])
def test_constants_are_summed_in_fp32(dtype, op, last):
    net = Net()
    total = net.node(op, np.ones((4096, 2), dtype), 0 if op == "CumSum" else [0])
    y = net.Mul(net.input("x", [2], dtype), total)
    assert engine_of(net.model(y)).run({"x": np.ones(2, dtype)})[y][-1].tolist() == [last, last]
