"""Each layer starts where the one before it ended. The sweeps show that results do not depend on that."""

from halfstep.backends.cuda.directions import in_alternating_directions
from halfstep.lowering.lower import Lowerer
from halfstep.passes.load import load_model
from tests.backends.cuda.test_cuda_compiler import GPUS, backend_for
from tests.models import Net


def test_layers_take_turns_whatever_small_layers_lie_between_them():
    net = Net()
    x, gate = net.input("x", [64, 32]), net.input("gate", [1, 32])
    first = net.MatMul(x, net.weight(32, 32))
    second = net.Mul(net.MatMul(first, net.weight(32, 32)), net.Softmax(net.MatMul(gate, net.weight(32, 32))))
    graph = load_model(net.model(net.MatMul(net.Softmax(second), net.weight(32, 32))))
    backend = backend_for(GPUS["H100"])
    network = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities).lower({"x": (64, 32), "gate": (1, 32)})

    planned = in_alternating_directions(backend.plan(network, {})[1])

    are_backwards = [each.launches[0].arguments[0] for each in planned if each.placed.layer.shape[0] == 64]
    assert are_backwards == [0, 1, 0, 1]
