"""Models and faults for the tests of devices."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.layers.expression import flatten, unflatten
from halfstep.layers.tensor import F32
from tests.models import Net

EXAMPLES = Path(__file__).parents[1] / "examples"
LENET = EXAMPLES / "mnist" / "lenet.onnx"


def digits(count, start=0):
    with np.load(EXAMPLES / "mnist" / "digits.npz") as arrays:
        return {name: arrays[name][start : start + count] for name in ("image", "labels")}


@cache
def lenet(precision):
    return halfstep.build(LENET, precision=precision, calib=digits(64, 1900), scheme="tensorrt", threads=1)


def chain(depth=4, size=12, bias=True):
    """Convolutions of one shape, so that they share their kernels."""
    net = Net()
    x = net.input("x", ["batch", 8, size, size])
    for index in range(depth):
        weights = [net.weight(8, 8, 3, 3), *[net.weight(8)] * bias]
        x = net.Relu(net.Conv(x, *weights, pads=[1] * 4, name=f"conv{index}"), name=f"relu{index}")
    return net.model(x)


def noise(count, size=12, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, 8, size, size), np.float32)}


@cache
def chain_engine(precision):
    return halfstep.build(chain(), precision=precision, calib=noise(8), scheme="tensorrt", threads=1)


def plant_fault(monkeypatch, name, tactic=None, factor=1.1):
    """Make the CPU's kernel for one layer too large. With a `tactic`, its other tactics stay right."""
    compile_network = CpuBackend.compile

    def spoilt(layer):
        def scaled(x):
            return x * factor if x.dtype == F32 else replace(x, args=(scaled(x.args[0]), *x.args[1:]))

        epilogue, operands = flatten([scaled(x) for x in unflatten(layer.epilogue, layer.operands, layer.shape)])
        return replace(layer, epilogue=epilogue, operands=operands)

    def compile_with_fault(self, network, tactics):
        def is_hit(layer):
            return layer.name == name and tactic in (None, tactics.get(name) or self.tactics(layer)[0])

        layers = tuple(spoilt(layer) if is_hit(layer) else layer for layer in network.layers)
        return compile_network(self, replace(network, layers=layers), tactics)

    monkeypatch.setattr(CpuBackend, "compile", compile_with_fault)
