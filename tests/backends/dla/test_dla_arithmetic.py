"""Each arithmetic against a plain loop that shares no code with it."""

import math
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

import halfstep
from tests.models import Net

SCALES = np.float32([0.031, 0.083, 0.11, 0.17])


def int8_chain(seed=0):
    """Three INT8 convolutions that give bytes, and their weights, weight scales and biases."""
    net, rng, layers = Net(), np.random.default_rng(seed), []
    x = net.QuantizeLinear(net.input("x", [1, 8, 10, 10]), SCALES[0], np.int8(0))
    for before, after in pairwise(SCALES):
        weights = rng.integers(-127, 128, (8, 8, 3, 3), np.int8)
        scales, bias = rng.uniform(0.0005, 0.004, 8).astype(np.float32), rng.normal(0, 1, 8).astype(np.float32)
        real = net.DequantizeLinear(weights, scales, np.zeros(8, np.int8), axis=0)
        y = net.Conv(net.DequantizeLinear(x, before, np.int8(0)), real, bias, pads=[1] * 4)
        x = net.QuantizeLinear(y, after, np.int8(0))
        layers.append((weights, np.float32(float(before) * scales.astype(float)), bias, float(after)))
    return net.model(x), layers


def gpu(sums, multipliers, biases):
    return np.rint(sums.astype(np.float32) * multipliers[:, None, None] + biases[:, None, None])


def fp16_rescale(sums, multipliers, biases):
    halves = [part.astype(np.float16).astype(np.float32)[:, None, None] for part in (multipliers, biases)]
    return np.rint((sums.astype(np.float32) * halves[0] + halves[1]).astype(np.float16))


def int16_accumulator(sums, multipliers, biases):
    return gpu(np.clip(sums, -32768, 32767), multipliers, biases)


def nvdla(sums, multipliers, biases):
    shift = 15 - (math.floor(math.log2(multipliers.max())) + 1)
    in_sums = biases.astype(float) / multipliers.astype(float)
    unit = 2 ** max(int(np.abs(in_sums).max()).bit_length() - 15, 0)
    result = np.empty_like(sums)
    for place, total in np.ndenumerate(sums):
        multiplier, bias = int(float(multipliers[place[0]]) * 2**shift), round(in_sums[place[0]] / unit) * unit
        exact = Fraction((int(total) + bias) * multiplier, 2**shift)
        result[place] = math.copysign(math.floor(abs(exact) + Fraction(1, 2)), exact)
    return result


def integer_loop(x, layers, rescale):
    steps = np.clip(np.rint(x[0] / SCALES[0]), -128, 127).astype(np.int64)
    for weights, product_scales, bias, out in layers:
        padded, sums = np.pad(steps, ((0, 0), (1, 1), (1, 1))), np.zeros_like(steps)
        for (output, channel, row, column), weight in np.ndenumerate(weights):
            sums[output] += int(weight) * padded[channel, row : row + 10, column : column + 10]
        multipliers, biases = (np.float32(part.astype(float) / out) for part in (product_scales, bias))
        steps = np.clip(rescale(sums, multipliers, biases), -128, 127).astype(np.int64)
    return steps


@pytest.mark.parametrize("rescale", [gpu, nvdla, fp16_rescale, int16_accumulator])
def test_an_arithmetic_is_byte_equal_to_an_integer_loop(rescale):
    model, layers = int8_chain()
    engine = halfstep.load(model, device="dla-sim", dla_arithmetic=rescale.__name__.replace("_", "-"), threads=1)
    differs_from_gpu = False
    for x in np.random.default_rng(1).normal(0, 1.5, (4, 1, 8, 10, 10)).astype(np.float32):
        (result,) = engine.run({"x": x}).values()
        np.testing.assert_array_equal(result[0], integer_loop(x, layers, rescale))
        differs_from_gpu |= not np.array_equal(result[0], integer_loop(x, layers, gpu))
    assert differs_from_gpu == (rescale is not gpu)


def test_nvdla_rounds_ties_away_from_zero_and_the_gpu_to_even():
    net = Net()
    x = net.DequantizeLinear(net.QuantizeLinear(net.input("x", [4, 1]), 1.0, np.int8(0)), 1.0, np.int8(0))
    y = net.MatMul(x, net.DequantizeLinear(np.int8([[1]]), 1.0, np.int8(0)))
    model, feed = net.model(net.QuantizeLinear(y, 2.0, np.int8(0))), {"x": np.float32([[-5], [-1], [1], [5]])}
    for arithmetic, expected in (("nvdla", [-3, -1, 1, 3]), ("gpu", [-2, 0, 0, 2])):
        (result,) = halfstep.load(model, device="dla-sim", dla_arithmetic=arithmetic).run(feed).values()
        assert result.ravel().tolist() == expected


@pytest.mark.parametrize(("chip", "tiny"), [("xavier", 0), ("orin", 2.0**-30)])
def test_fp16_narrows_biases_and_results_and_saturates(chip, tiny):
    net = Net()
    y = net.Gemm(net.input("x", [1, 1]), np.float32([[300, 0, 0]]), np.float32([0, 1 + 2.0**-12, 2.0**-30]))
    model = net.model(net.Mul(net.Relu(y), np.float32([1, 1, 2.0**15])))
    engine = halfstep.build(model, precision="fp16", device="dla-sim", dla=chip)
    (result,) = engine.run({"x": np.float32([[300]])}).values()
    assert result.ravel().tolist() == [65504, 1, tiny * 2**15]
