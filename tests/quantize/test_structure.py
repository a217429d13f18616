"""The planner's layers are lowering's."""

import gc
import weakref

import numpy as np
import pytest

from halfstep.lowering.lower import Lowerer
from halfstep.ops.op import Role
from halfstep.ops.operators import OPS, op_of
from halfstep.quantize.planning.planner import make_plan
from halfstep.quantize.planning.structure import Structure
from tests.engines import network_of
from tests.models import Net
from tests.quantize.models import narrow, rounded_tensors

CHANNELS = 8
NOT_UNARY = {"BatchNormalization", "Div", "PRelu", "Swish"}  # Swish needs opset 24.
ACTIVATIONS = [
    name for name, op in OPS.items() if op.role is Role.ELEMENTWISE and op.data_inputs == 1 and name not in NOT_UNARY
]


def conv(net, x):
    return net.Conv(x, net.weight(CHANNELS, CHANNELS, 3, 3), pads=[1] * 4)


def activation(net, x):
    return net.node(str(net.random.choice(ACTIVATIONS)), x)


def gated(net, x):
    return net.Mul(x, net.Sigmoid(net.Conv(net.GlobalAveragePool(x), net.weight(CHANNELS, CHANNELS, 1, 1))))


def channels_last(net, x):
    rows = activation(net, net.Transpose(x, perm=[0, 2, 3, 1]))
    rows = net.LayerNormalization(rows, net.weight(CHANNELS))
    return net.Transpose(net.MatMul(rows, net.weight(CHANNELS, CHANNELS)), perm=[0, 3, 1, 2])


def scaled_residual(net, x):
    return net.Add(net.Mul(channels_last(net, x), net.weight(CHANNELS, 1, 1)), x)


def attention(net, x):
    scores = net.Mul(net.MatMul(x, net.Transpose(conv(net, x), perm=[0, 1, 3, 2])), 0.3)
    return net.MatMul(net.Softmax(scores), conv(net, x))


BLOCKS = [
    conv,
    activation,
    gated,
    channels_last,
    scaled_residual,
    attention,
    lambda net, x: net.Add(conv(net, x), x),
    lambda net, x: net.Mul(x, activation(net, x)),
    lambda net, x: net.Add(x, net.weight(CHANNELS, 1, 1)),
    lambda net, x: net.Softmax(x),
    lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda net, x: net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda net, x: net.Conv(activation(net, net.Concat(x, x, axis=1)), net.weight(CHANNELS, 2 * CHANNELS, 1, 1)),
]


def groups(layers, among):
    return {frozenset(node.name for node in layer.nodes if node in among) for layer in layers} - {frozenset()}


@pytest.mark.parametrize("seed", range(40))
def test_the_nodes_that_compute_share_a_layer_in_the_plan_just_where_they_do_when_lowered(seed):
    net = Net(seed=seed)
    x = conv(net, net.input("x", ["batch", CHANNELS, *(["height", "width"] if seed % 2 else [5, 6])]))
    for block in net.random.choice(BLOCKS, 8):
        x = block(net, x)
    graph = net.graph(x)
    structure = Structure(graph)
    computing = {node for node, role in structure.roles.items() if role is not Role.MOVE and not op_of(node).is_view}

    assert groups(structure.layers, computing) == groups(network_of(graph, x=(3, CHANNELS, 5, 6)).layers, computing)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_pool_after_any_activation_is_narrow(name):
    net = Net()
    x = net.node(name, conv(net, net.input("x", ["batch", CHANNELS, 8, 8])))
    plan, _ = narrow(net.graph(conv(net, net.MaxPool(x, kernel_shape=[2, 2], name="pool"))))
    assert plan.nodes["pool"].precision == "int8"


def test_nothing_is_rounded_between_a_layer_and_an_activation_that_joins_it_through_a_view():
    net = Net()
    rows = net.Relu(net.Transpose(conv(net, net.input("x", ["batch", CHANNELS, 4, 4])), perm=[0, 2, 3, 1]))
    _, explicit = narrow(net.graph(net.MatMul(rows, net.weight(CHANNELS, 4))), "fp16")
    assert rounded_tensors(explicit) == {"x", rows}


def test_nothing_is_rounded_between_a_layer_and_a_residual_that_joins_it_through_a_view():
    net = Net()
    x = conv(net, net.input("x", ["batch", CHANNELS, 4, 4]))
    product = net.MatMul(net.Transpose(x, perm=[0, 2, 3, 1]), net.weight(CHANNELS, CHANNELS))
    back = net.Transpose(product, perm=[0, 3, 1, 2])
    _, explicit = narrow(net.graph(conv(net, net.Add(back, x))), "fp16")
    assert rounded_tensors(explicit).isdisjoint((product, back))


def test_a_gate_is_not_rounded_though_it_is_stored():
    net = Net()
    graph = net.graph(conv(net, gated(net, conv(net, net.input("x", ["batch", CHANNELS, 4, 4])))))
    gate = next(node.outputs[0] for node in graph.nodes if node.op == "Sigmoid")
    assert gate not in rounded_tensors(narrow(graph)[1])


def test_rows_of_tables_are_summed_as_floats_in_int8():
    net = Net()
    rows = [net.Gather(net.weight(4, CHANNELS), net.input(name, ["batch", 3], np.int64)) for name in "ab"]
    total = net.Add(*rows)
    graph = net.graph(net.MatMul(total, net.weight(CHANNELS, 4)))
    assert rounded_tensors(narrow(graph, feed=net.feed(batch=16))[1]) == {total}


def test_a_transposed_convolution_keeps_its_activation_as_it_does_in_int8():
    net = Net()
    x = net.input("x", ["batch", CHANNELS, 4, 4])
    structure = Structure(net.graph(net.Tanh(net.ConvTranspose(x, net.weight(CHANNELS, 4, 3, 3), strides=[2, 2]))))
    assert len(structure.layers) == 1


UNLOWERED = {
    "no typical size fits": lambda net, x: net.Add(x, net.weight(7, 7)),
    "the data decides a size": lambda net, x: net.Compress(x, net.input("keep", ["batch"], np.bool_), axis=0),
}


@pytest.mark.parametrize("why", UNLOWERED)
def test_nodes_of_unknown_shapes_still_make_layers(why):
    net = Net()
    x = UNLOWERED[why](net, net.input("x", ["batch", CHANNELS, "height", "width"]))
    structure = Structure(net.graph(attention(net, net.Relu(conv(net, x)))))
    layers = [[node.op for node in layer.nodes] for layer in structure.layers]

    assert ["Conv", "Relu"] in layers
    assert ["MatMul", "Mul", "Softmax", "MatMul"] in layers
    assert structure.is_transformer


def test_a_graph_is_lowered_once_for_all_its_plans_and_is_not_kept(monkeypatch):
    net, calls, translate = Net(), [], Lowerer.translate
    monkeypatch.setattr(Lowerer, "translate", lambda self, shapes: calls.append(shapes) or translate(self, shapes))
    graph = net.graph(net.Relu(conv(net, net.input("x", ["batch", CHANNELS, 4, 4]))))
    narrow(graph)
    make_plan(graph, "fp16")
    assert len(calls) == 1

    alive = weakref.ref(graph)
    del graph
    gc.collect()
    assert alive() is None
