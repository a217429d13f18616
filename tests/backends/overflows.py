"""FP16 models with one layer of each kind, and feeds that put a single element on each side of FP16's limit.

Each layer ends in (PEAK - GAIN * core) + offset, for a core of about 1. A lane that holds no element has a core and an
offset of 0, and so overflows; a real one does only where its offset says so.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto

from halfstep.backends.segments import Segments
from halfstep.errors import Fp16OverflowError
from halfstep.ir.graph import Graph
from halfstep.layers.kinds import Abilities
from halfstep.layers.tensor import F16, F32
from halfstep.lowering.lower import Lowerer
from tests.models import Net

PEAK = 1e5


def planned(graph):
    """The graph with its Casts marked as a plan's."""
    return replace(graph, nodes=tuple(replace(n, origins=()) if n.op == "Cast" else n for n in graph.nodes))


def _ones(net, name, *shape, dtype=F16):
    net.given[name] = np.ones(shape, dtype)
    tensor = net.input(name, shape, dtype)
    return tensor if dtype == F32 else net.Cast(tensor, to=TensorProto.FLOAT)


def _mean_weights(net, *shape, terms):
    return net.Cast(net.constant(np.full(shape, 1 / terms, F16)), to=TensorProto.FLOAT)


def _convolution(net, x, outputs, side, group=1):
    terms = x[1] // group * side * side
    weights = _mean_weights(net, outputs, x[1] // group, side, side, terms=terms)
    return net.Conv(_ones(net, "x", *x), weights, group=group), (x[0], outputs, x[2] - side + 1, x[3] - side + 1)


def _attention(net):
    q, k, v = _ones(net, "q", 2, 19, 16), _ones(net, "k", 2, 16, 21), _ones(net, "v", 2, 21, 13)
    return net.MatMul(net.Softmax(net.MatMul(q, k)), v), (2, 19, 13)


def _gather(net):
    net.given["at"] = np.array([0, 3, 1], np.int64)
    return net.Gather(_ones(net, "x", 4, 21), net.input("at", [3], np.int64)), (3, 21)


def _resize(net):
    scales = net.constant(np.array([1, 1, 2, 2], F32))
    return net.Resize(_ones(net, "x", 1, 5, 3, 3), "", scales, mode="linear"), (1, 5, 6, 6)


CORES = {
    "elementwise": lambda net: (_ones(net, "x", 3, 37), (3, 37)),
    "scalar": lambda net: (_ones(net, "x", 1), (1,)),
    "long": lambda net: (_ones(net, "x", 9, 1003), (9, 1003)),
    "linear": lambda net: (net.MatMul(_ones(net, "x", 71, 32), _mean_weights(net, 32, 77, terms=32)), (71, 77)),
    "batched": lambda net: (net.MatMul(_ones(net, "x", 2, 7, 1), _ones(net, "b", 2, 1, 19)), (2, 7, 19)),
    "convolution": lambda net: _convolution(net, (1, 32, 13, 11), 37, 3),
    "stem": lambda net: _convolution(net, (1, 3, 9, 9), 11, 3),
    "depthwise": lambda net: _convolution(net, (1, 19, 7, 9), 19, 3, group=19),
    "pool": lambda net: (net.AveragePool(_ones(net, "x", 1, 5, 6, 6), kernel_shape=[2, 2]), (1, 5, 5, 5)),
    "attention": _attention,
    "rows": lambda net: (net.Mul(net.Softmax(_ones(net, "x", 5, 37)), np.float32(37)), (5, 37)),
    "short-rows": lambda net: (net.Mul(net.Softmax(_ones(net, "x", 37, 3)), np.float32(3)), (37, 3)),
    "reduction": lambda net: (net.ReduceMean(_ones(net, "x", 9, 21), net.constant(np.array([0]))), (1, 21)),
    "gather": _gather,
    "resize": _resize,
}


class Model(NamedTuple):
    graph: Graph
    given: dict


@cache
def model_named(name, is_stored=True):
    """Unless `is_stored`, the rounded value goes on into a Tanh, which hides its infinity."""
    net = Net()
    net.given = {}
    core, shape = CORES[name](net)
    net.given["offset"] = np.zeros(shape, F32)
    wide = net.Add(net.Sub(np.float32(PEAK), net.Mul(core, np.float32(PEAK))), net.input("offset", shape))
    result = net.Cast(wide, to=TensorProto.FLOAT16)
    result = result if is_stored else net.Tanh(net.Cast(result, to=TensorProto.FLOAT))
    return Model(planned(net.graph(result)), net.given)


def programs_of(graph, shapes, open_backend, most=None):
    """One for each tactic."""
    backend = open_backend(Segments(1))
    network = Lowerer(graph, backend.byte_dtype, abilities=getattr(backend, "abilities", Abilities())).lower(shapes)
    offered = {layer.name: backend.tactics(layer)[:most] for layer in network.layers}
    for turn in range(max(map(len, offered.values()))):
        yield backend.compile(network, {name: each[turn % len(each)] for name, each in offered.items()})


def check_model(name, open_backend, is_stored=True, most=None, spots=3):
    graph, given = model_named(name, is_stored)
    size = given["offset"].size

    def run(program, changes):
        offset = given["offset"].copy()
        offset.flat[list(changes)] = list(changes.values())
        return program.run([(given | {"offset": offset})[spec.name] for spec in graph.inputs])

    for program in programs_of(graph, {key: array.shape for key, array in given.items()}, open_backend, most):
        for turn, spot in enumerate(np.linspace(size - 1, 0, spots).astype(int).tolist()):
            beside = {spot - 1: math.inf, (spot + 1) % size: math.nan} if size > 2 else {}
            with pytest.raises(Fp16OverflowError, match="FP16 overflow in layer"):
                run(program, beside | {spot: (-1) ** turn * 67000})
        run(program, {0: -math.inf, size // 2: math.nan, size - 1: math.inf})
        (result,) = run(program, {0: -64000, size - 1: 64000}).values()
        assert np.isfinite(result).all()


def perceptron(gain=1.0, name="first"):
    """With a large gain the hidden values overflow, and the Tanh at the end would make that a finite number."""
    net = Net()
    x = net.input("x", ["batch", 16])
    hidden = net.Relu(net.MatMul(x, np.abs(net.random.standard_normal((16, 32))).astype(F32) * gain, name=name))
    small = np.abs(net.random.standard_normal((32, 8))).astype(F32) / 4000
    return net, net.model(net.Tanh(net.MatMul(hidden, small, name="second"), outputs=["y"]))


def rows_of(value, batch=3):
    """Ones, with the value in the last row."""
    x = np.ones((batch, 16), F32)
    x[-1] = value
    return {"x": x}
