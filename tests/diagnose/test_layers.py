import numpy as np
import pytest

import halfstep
from halfstep.runtime.introspect import describe_layers
from tests.commands import classifier, samples
from tests.diagnose.faults import chain, codes, diff, int8, noise
from tests.models import Net


def by_name(result):
    return {layer.name: layer for layer in result.layers}


def test_own_error_is_told_from_inherited_error():
    def edit(weights):
        weights[2] *= 1.1

    layers = by_name(diff(chain(), chain(edit=edit)))
    assert [layers[f"conv{index}"].own for index in range(6)] == pytest.approx([0, 0, 10, 0, 0, 0], abs=1e-3)
    assert [layers[f"conv{index}"].inherited for index in range(6)] == pytest.approx([0, 0, 0, 10, 10, 10], abs=1e-3)
    assert [layers[f"conv{index}"].effect for index in range(6)] == pytest.approx([0, 0, 10, 0, 0, 0], abs=0.01)


def test_one_ruined_channel_shows_though_the_tensor_looks_right():
    def faint(weights):
        weights[2][0] /= 50
        weights[3][:, 0] *= 50

    def lost(weights):
        faint(weights)
        weights[2][0] = 0

    layer = by_name(diff(chain(edit=faint), chain(edit=lost)))["conv2"]
    assert layer.own < 1 < 20 < layer.effect
    assert layer.worst_channel == pytest.approx(100)


def test_an_error_that_reaches_no_output_has_no_effect():
    def unused(weights):
        weights[3][:, 0] = 0

    def changed(weights):
        unused(weights)
        weights[2][0] *= 3

    result = diff(chain(edit=unused), chain(edit=changed))
    assert by_name(result)["conv2"].own > 30
    assert (by_name(result)["conv2"].effect, codes(result)) == (0, [])


def test_the_layers_are_those_that_ship():
    engine = int8(chain())
    shipped = [layer.name for layer in describe_layers(engine, {"x": (16, 8, 6, 6)}) if layer.kind != "copy"]
    result = diff(chain(), engine)
    assert [layer.name for layer in result.layers] == shipped
    data = noise(16, seed=1)
    (right,), (got,) = (each.run(data).values() for each in (halfstep.load(chain()), engine))
    assert result.layers[-1].total == pytest.approx(100 * np.linalg.norm(got - right) / np.linalg.norm(right), rel=1e-3)


def test_one_int8_engine_on_two_devices_has_no_error():
    engine = int8(chain())
    result = diff(engine, engine, device_b="reference")
    assert result.devices == ("cpu", "reference")
    assert {layer.own for layer in result.layers} == {0}


def test_two_plans_of_one_model():
    model = chain()
    layers = by_name(diff(int8(model), int8(model, layer_precision="conv3=fp32")))
    assert layers["conv0"].own == layers["conv5"].own == 0 < layers["conv3"].own < 3


def test_per_row_layers_and_lengths_that_vary():
    net = Net()
    x = net.LayerNormalization(net.input("x", ["batch", "length", 16]), np.ones(16, np.float32), name="norm")
    model = net.model(
        net.MatMul(net.Relu(net.MatMul(x, net.weight(16, 32), name="up")), net.weight(32, 16), name="down")
    )
    feeds = [net.feed(batch=1, length=length) for length in (3, 9, 5, 9)]
    layers = by_name(diff(model, int8(model, feeds), feeds, batch=1))
    assert 0.1 < layers["up"].own < 2
    assert 0.1 < layers["down"].inherited < 2


def test_layers_that_onnxruntime_runs_are_compared_too():
    def model(factor):
        net = Net()
        x = net.Mul(net.input("x", ["batch", 8, 6, 6]), factor, name="scale")
        return net.model(net.Neg(net.LRN(x, size=3, name="foreign")), net.NonZero(net.Relu(x)))

    result = diff(model(1.5), model(1.6))
    assert (by_name(result)["foreign"].kind, by_name(result)["foreign"].own) == ("segment", 0)
    assert result.findings[0].nodes[0] == "scale"


def renamed(model):
    for node in model.graph.node:
        node.output[:] = [name if name == "scores" else f"new/{name}" for name in node.output]
        node.input[:] = [f"new/{name}" if name.endswith("_out") else name for name in node.input]
    return model


@pytest.mark.parametrize("suffix", ["/before_relu", "/in_steps"])
def test_a_models_tensor_is_compared_though_it_is_named_like_a_plans(suffix):
    model = chain(depth=2)
    name = model.graph.node[1].output[0]
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = name + suffix
    assert by_name(diff(model, int8(model)))["conv0"].tensor == name + suffix


def test_tensors_are_paired_by_their_nodes_when_renamed():
    result = diff(classifier(), renamed(classifier()), samples(8))
    assert [layer.own for layer in result.layers] == [0, 0]


@pytest.mark.parametrize(
    ("other", "reason"),
    [(chain(prefix="other_"), "share no node or tensor name"), (chain(edit=list.reverse), "unrelated values")],
)
def test_models_that_cannot_be_aligned_get_their_outputs_compared(other, reason):
    result = diff(chain(), other)
    assert (result.layers, result.samples, codes(result)) == ((), 16, ["not-aligned"])
    assert reason in result.findings[0].message
    assert (result.outputs.divergence > 50) == (reason == "unrelated values")
