from dataclasses import replace

import numpy as np
import pytest

from halfstep.errors import UsageError
from halfstep.ops.onnxruntime.session import Session
from halfstep.passes.load import load_model
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.plan import Gains
from halfstep.quantize.planning.channel_groups import channel_groups
from halfstep.quantize.planning.planner import make_plan
from halfstep.quantize.planning.structure import Structure
from tests.models import Net, relative_error
from tests.quantize.uneven_models import MODELS, SAMPLES


def with_gains(graph, gains):
    return apply_plan(graph, replace(make_plan(graph, "fp32", scheme="tensorrt"), gains=gains))


@pytest.mark.parametrize("name", MODELS)
def test_any_gains_of_the_groups_leave_a_float_model_as_it_was(name):
    graph, rng = load_model(MODELS[name]()), np.random.default_rng(0)
    structure, gains = Structure(graph), {}
    groups = channel_groups(structure)
    readers = {layer.node.name for group in groups for layers in group.readers.values() for layer in layers}
    assert readers == {node.name for node in structure.weighted} - {"stem"}
    assert all(group.folds == (name != "cross_stage") for group in groups)
    for group in groups:
        factors = rng.uniform(1, 50, 1000)
        for source in group.sources:
            gains[source] = Gains(tuple(factors[group.channels[source].ravel()]), -group.channels[source].ndim)
    outputs = (Session(each, threads=1).run(SAMPLES)["y"] for each in (with_gains(graph, gains), graph))
    assert relative_error(*outputs) < 1e-5


OTHER_READERS = {
    "an output": lambda net, x: x,
    "a sigmoid": lambda net, x: net.Sigmoid(x),
    "an offset": lambda net, x: net.Add(x, 1.0),
    "a sum with an input": lambda net, x: net.Conv(net.Add(x, "x"), net.weight(2, 4, 1, 1)),
    "a join of rows": lambda net, x: net.Conv(net.Concat(x, x, axis=2), net.weight(2, 4, 1, 1)),
    "a product along rows": lambda net, x: net.MatMul(x, net.weight(4, 2)),
    "a flattened map": lambda net, x: net.Gemm(net.Flatten(x), net.weight(64, 2)),
    "more channels": lambda net, x: net.Conv(net.Resize(x, None, [1.0, 2.0, 1.0, 1.0]), net.weight(2, 8, 1, 1)),
    "a slope": lambda net, x: net.Conv(net.PRelu(x, x), net.weight(2, 4, 1, 1)),
}


@pytest.mark.parametrize("reader", OTHER_READERS)
def test_a_tensor_gets_no_gains_if_a_reader_would_feel_them(reader):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", [1, 4, 4, 4]), net.weight(4, 4, 1, 1), outputs=["source"]))
    graph = net.graph(net.Conv(x, net.weight(2, 4, 1, 1)), OTHER_READERS[reader](net, x))
    assert not any(x in group.channels for group in channel_groups(Structure(graph)))
    with pytest.raises(UsageError, match="gains would change the model"):
        with_gains(graph, {"source": Gains((1, 2, 3, 4), -3)})


def test_the_two_sides_of_a_sum_need_the_same_gains():
    graph, gains = load_model(MODELS["residual"]()), Gains((2,) * 8, -3)
    for sides in ({"stem_out": gains}, {"stem_out": gains, "outer_out": replace(gains, factors=(3,) * 8)}):
        with pytest.raises(UsageError, match=r"'add_\d+' can neither hand on nor undo"):
            with_gains(graph, sides)
