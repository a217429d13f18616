import numpy as np
import onnx
import onnx.parser
import pytest

import halfstep
from halfstep.runtime.introspect import describe_layers
from tests.bodies import Body
from tests.models import Net
from tests.plugins import DOMAIN, roll

SWISH = """
<domain: "com.example", opset_import: ["" : 13]>
Swish <beta: float = 1.0> (x) => (y) {
    b = Constant <value_float: float = @beta> ()
    scaled = Mul (x, b)
    gate = Sigmoid (scaled)
    y = Mul (x, gate)
}
"""


def function(text, opset=21):
    return onnx.parser.parse_function(f'<domain: "{DOMAIN}", opset_import: ["" : {opset}, "{DOMAIN}" : 1]> {text}')


def swish(x, beta=1.0):
    return x / (1 + np.exp(-beta * x))


def result(model, feed, *plugins):
    (y,) = halfstep.load(model, plugins=plugins, device="reference", no_fallback=True).run(feed).values()
    return y


@pytest.mark.parametrize("form", ["function", "model.onnx", "function.onnx", "function.onnxtxt"])
def test_it_fuses_and_the_engine_needs_nothing_more(form, tmp_path):
    net, plugin = Net(), onnx.parser.parse_function(SWISH)
    weights = net.random.standard_normal((4, 4), np.float32)
    product = net.MatMul(net.input("x", [2, 4]), weights)
    model = net.model(net.Swish(net.Swish(product, beta=2.0, domain=DOMAIN, name="first"), domain=DOMAIN))
    contents = {
        "model.onnx": onnx.ModelProto(ir_version=10, functions=[plugin]).SerializeToString(),
        "function.onnx": plugin.SerializeToString(),
        "function.onnxtxt": SWISH.encode(),
    }
    if form in contents:
        (plugin := tmp_path / form).write_bytes(contents[form])
    halfstep.build(model, tmp_path / "e.engine", plugins=[plugin], device="reference")
    engine, feed = halfstep.load(tmp_path / "e.engine", device="reference", no_fallback=True), net.feed()
    np.testing.assert_allclose(*engine.run(feed).values(), swish(swish(feed["x"] @ weights, 2)), atol=1e-6)
    (layer,) = describe_layers(engine)
    assert "first" in layer.nodes


@pytest.mark.parametrize(("own", "models", "axes"), [(11, 17, (1, 2)), (23, 11, (1,))])
def test_a_function_keeps_the_meaning_of_its_own_opset(own, models, axes):
    net = Net(opset=models)
    model, feed = net.model(net.Soft(net.input("x", [2, 3, 4]), domain=DOMAIN)), net.feed()
    y = result(model, feed, function("Soft (x) => (y) { y = Softmax <axis = 1> (x) }", own))
    np.testing.assert_allclose(y, np.exp(feed["x"]) / np.exp(feed["x"]).sum(axes, keepdims=True), atol=1e-6)


def test_in_a_body_it_may_call_other_plugins():
    outer = function("Step (x) => (y) { rolled = com.example.Roll <by = 1> (x) y = com.example.Swish (rolled) }")
    net = Net()
    body = Body(net, loop=True)
    step = body.Step(body.input("state"), domain=DOMAIN)
    model, feed = net.model(net.Loop(2, None, net.input("x", [2, 8]), body=body.of(body.condition, step))), net.feed()
    y = result(model, feed, outer, onnx.parser.parse_function(SWISH), roll)
    np.testing.assert_allclose(y, swish(swish(np.roll(feed["x"], 2, 1))), atol=1e-6)


def test_a_plugin_takes_the_place_of_the_models_own_function():
    net = Net()
    model, feed = net.model(net.Roll(net.input("x", [2, 8]), domain=DOMAIN)), net.feed()
    model.functions.append(function("Roll (x) => (y) { y = Neg (x) }"))
    np.testing.assert_array_equal(result(model, feed), -feed["x"])
    np.testing.assert_array_equal(result(model, feed, roll), np.roll(feed["x"], 1, 1))
    np.testing.assert_array_equal(result(model, feed, function("Roll (x) => (y) { y = Abs (x) }")), abs(feed["x"]))


@pytest.mark.parametrize(
    "texts",
    [
        ["Twice (x) => (y) { y = Neg (x) }"],
        ["Twice (x, z) => (y) { y = com.example.Twice (x, z) }"],
        ["Twice (x, z) => (y) { y = com.example.Back (x) }", "Back (x) => (y) { y = com.example.Twice (x, x) }"],
    ],
)
def test_a_function_that_does_not_fit_names_the_node(texts):
    net = Net()
    model = net.model(net.Twice(net.input("x", [2]), "x", domain=DOMAIN, name="twice"))
    with pytest.raises(halfstep.ModelError, match=r"The plugin of node 'twice' .* cannot be inlined"):
        result(model, net.feed(), *map(function, texts))
