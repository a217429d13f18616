"""Rare sizes and ranks that the data decides."""

import numpy as np
import pytest

from halfstep.errors import DataError
from halfstep.runtime.flow.remainder import EngineFlow
from halfstep.runtime.introspect import describe_layers
from tests.bodies import branch
from tests.engines import engine_of
from tests.models import Net
from tests.runtime.flow.test_flow import assert_as_onnxruntime


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_top_k_may_keep_nothing(device):
    net = Net()
    model = net.model(*net.TopK(net.input("x", ["n", 3]), net.input("k", [1], np.int64), axis=0, outputs=2))
    engine = engine_of(model, device, fallback=False)
    for rows, count in ((4, 2), (4, 0), (0, 0), (5, 3)):
        assert_as_onnxruntime(engine, model, net.feed(n=rows) | {"k": np.int64([count])})


def test_a_mean_of_nothing_is_zero_where_it_is_folded_too():
    net = Net()
    nothing = net.Slice(net.weight(2, 3), [0], net.Shape(x := net.input("x", ["n"])), [1])
    model = net.model(net.Add(net.ReduceMean(nothing, [1]), net.ReduceSum(x)))
    assert_as_onnxruntime(engine_of(model, "reference"), model, net.feed(n=0))


@pytest.mark.parametrize("decider", ["values", "sizes"])
def test_a_rank_that_a_branch_decides_is_blamed_on_the_data(decider):
    net = Net()
    x = net.input("x", ["n", 3])
    rows = net.Size(x) if decider == "sizes" else net.Cast(net.ReduceSum(x, keepdims=0), to=7)
    y = branch(net, net.Greater(rows, 3), lambda b: b.Relu(x), lambda b: b.Reshape(x, [-1]))
    model = net.model(net.Transpose(y, perm=[1, 0], name="turn"))
    engine = engine_of(model)

    with pytest.raises(DataError, match="'turn'"):
        engine.run({"x": np.ones((1, 3), np.float32)})
    assert_as_onnxruntime(engine, model, {"x": np.ones((2, 3), np.float32)})


def test_guessed_sizes_do_not_multiply_into_a_huge_layer():
    net = Net()
    y = net.Expand(net.input("x", [4]), net.Concat(net.input("shape", [4], np.int64), [1], axis=0))

    layers = describe_layers(engine_of(net.model(net.MatMul(y, net.weight(4, 2)))))
    assert 0 < max(layer.macs for layer in layers) <= 8**4 * 4 * 2


def test_a_branch_that_fits_no_default_size_does_not_lead_to_huge_ones(monkeypatch):
    net, rehearse, met = Net(), EngineFlow.rehearse, []
    x, flag = net.input("x", [1, "d", "h", "w"]), net.input("flag", [], np.bool_)
    y = branch(net, flag, lambda b: b.Relu(x), lambda b: b.Reshape(x, [-1, 7]))
    monkeypatch.setattr(EngineFlow, "rehearse", lambda *given: met.append(given[1].inputs[0].shape) or rehearse(*given))
    engine_of(net.model(y), "reference")

    assert max(met) == (1, 256, 256, 256)


def test_a_size_that_does_not_fit_is_not_blamed_on_the_inputs_shapes():
    net = Net()
    engine = engine_of(net.model(net.Reshape(net.input("x", [2, 6]), net.input("to", [2], np.int64), name="fold")))
    with pytest.raises(DataError, match=r"^These inputs lead to sizes .* node 'fold' .* reshaped to 5x5\.$"):
        engine.run(net.feed() | {"to": np.int64([5, 5])})
