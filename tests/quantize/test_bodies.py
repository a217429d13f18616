"""The layers inside If, Loop and Scan take a precision like any others."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.errors import DataError
from halfstep.ir.onnx.proto import inner_nodes
from halfstep.ir.onnx.stored import all_nodes
from halfstep.quantize.apply import apply_plan, tied_to_weights
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.planning.planner import make_plan
from halfstep.runtime.introspect import describe_layers, file_of
from tests.bodies import Body, branch
from tests.models import Net, relative_error, run_onnxruntime
from tests.runtime.flow.flow_models import MODELS

MOST_ERROR = {"int8": 0.05, "fp16": 2e-3, "bf16": 2e-2, "fp8": 0.1}


def layered():
    """One weight is read outside, in both branches and in the loop of one. The branches' nodes share their names."""
    net = Net()
    x, flag, shared = net.input("x", ["batch", 32]), net.input("flag", [], np.bool_), net.weight(32, 32)

    def dense(b, source, name, weight=None):
        return b.Relu(b.Add(b.MatMul(source, weight or b.weight(32, 32), name=name), b.weight(32)))

    def looping(b):
        body = Body(b, loop=True)
        h = body.Tanh(dense(body, dense(body, body.input("h"), "step"), "step_shared", shared))
        return b.Loop(np.int64(3), None, dense(b, x, "first"), body=body.of(body.condition, h))

    y = branch(net, flag, looping, lambda b: dense(b, dense(b, x, "first"), "other_shared", shared))
    return net, net.model(dense(net, y, "last", shared))


def samples(net, *flags):
    return [net.feed(batch=16) | {"flag": np.array(flag)} for flag in flags * 4]


def precisions(engine):
    return {layer.name: layer.precision for layer in describe_layers(engine) if layer.macs}


@pytest.mark.parametrize("precision", MOST_ERROR)
def test_every_gemm_in_a_body_is_narrow_and_the_file_is_still_onnx(precision, tmp_path):
    net, model = layered()
    feeds, path = samples(net, True, False), tmp_path / "engine.onnx"
    halfstep.build(model, path, precision=precision, calib=feeds, no_check=True, no_fallback=True, threads=1)
    engine = halfstep.load(path, threads=1)

    assert list(precisions(engine).values()) == [precision.replace("fp8", "fp16")] * 6
    for feed in feeds[:2]:
        ((name, result),) = engine.run(feed).items()
        assert 1e-5 < relative_error(result, run_onnxruntime(model, feed)[name]) < MOST_ERROR[precision]
        assert relative_error(result, run_onnxruntime(path, feed)[name]) < MOST_ERROR[precision] / 2


def test_a_branch_that_no_sample_takes_stays_float_and_a_pattern_reaches_into_a_loop():
    net, model = layered()
    options = {"precision": "int8", "calib": samples(net, True), "layer_precision": {"step": "fp32"}, "threads": 1}
    engine = halfstep.build(model, **options)
    reasons = {layer.name: layer.reason for layer in describe_layers(engine)}

    assert precisions(engine).items() >= {("step", "fp32"), ("step_shared", "int8"), ("other_shared", "fp32")}
    assert "calibration gave no range" in reasons["other_shared"]


def test_an_overflow_inside_a_body_is_noticed():
    net, model = layered()
    engine, (feed, *_) = halfstep.build(model, precision="fp16", threads=1), samples(net, False)
    with pytest.raises(DataError, match="FP16 overflow"):
        engine.run(feed | {"x": feed["x"] * 1e6})


def test_the_check_mends_a_layer_inside_a_body():
    net = Net()
    x, flag = net.input("x", ["batch", 32]), net.input("flag", [], np.bool_)
    weight = np.diag([1e-4, *[1] * 31]).astype(np.float32)
    model = net.model(branch(net, flag, lambda b: b.MatMul(x, weight), lambda b: b.Neg(x)))
    feeds = [feed | {"x": feed["x"] * np.float32([1e4, *[1] * 31])} for feed in samples(net, True)]
    engine = halfstep.build(model, precision="int8", calib=feeds, threads=1)

    assert "repaired" in [finding.code for finding in engine.findings]
    for name, expected in run_onnxruntime(model, feeds[0]).items():
        assert relative_error(engine.run(feeds[0])[name], expected) < 0.1


def test_a_plan_that_names_no_inner_node_leaves_bodies_as_they_are():
    net, model = layered()
    graph = net.graph(model.graph.output[0].name)
    plan = make_plan(graph, "int8", calibrate(graph, samples(net, True, False)))
    outer = replace(plan, nodes={node.name: plan.nodes[node.name] for node in graph.nodes})
    (owner,) = (node for node in apply_plan(graph, outer).nodes if node.bodies)

    assert "QuantizeLinear" not in [each.op_type for each in inner_nodes(owner)]
    assert tied_to_weights(plan, graph).weights != tied_to_weights(outer, graph).weights


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_any_control_flow_is_built_narrow(name, precision):
    model, feeds = MODELS[name]()
    engine = halfstep.build(model, precision=precision, calib=feeds, device="reference", no_fallback=True)
    for output, expected in run_onnxruntime(model, feeds[0]).items():
        assert relative_error(engine.run(feeds[0])[output], expected) < 0.1


def test_the_file_has_unsigned_weights_inside_bodies_too(tmp_path):
    net, model = layered()
    halfstep.build(model, tmp_path / "engine.onnx", precision="int8", calib=samples(net, True, False), threads=1)
    nodes = list(all_nodes(onnx.load(tmp_path / "engine.onnx").graph.node))
    writers = {name: node for node in nodes for name in node.output}

    weights = [writers[node.input[1]].input[0] for node in nodes if node.op_type == "MatMul"]
    assert len(weights) == 6 and all(name.endswith("/unsigned") for name in weights)


@pytest.mark.parametrize(("precision", "flag"), [("int8", "--int8"), ("fp16", "step:fp16")])
def test_an_export_for_tensorrt_has_the_bodies_precisions(precision, flag, tmp_path):
    net, model = layered()
    feeds = samples(net, True, False)
    engine = halfstep.build(model, precision=precision, calib=feeds, scheme="tensorrt", threads=1)
    exported = halfstep.export(engine, tmp_path / "exported.onnx")
    ops = [node.op_type for node in all_nodes(onnx.load(tmp_path / "exported.onnx").graph.node)]

    assert flag in exported.command and "Cast" not in ops
    assert ops.count("QuantizeLinear") == ops.count("DequantizeLinear") >= 6 * (precision == "int8")
    for name, result in run_onnxruntime(tmp_path / "exported.onnx", feeds[0]).items():
        assert relative_error(result, engine.run(feeds[0])[name]) < 0.01


def test_a_gelu_that_was_recognised_in_a_body_is_spelled_out_again_for_tensorrt(tmp_path):
    net = Net(opset=13)
    x, flag = net.input("x", [2, 8]), net.input("flag", [], np.bool_)
    y = branch(net, flag, lambda b: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)), 0.5), lambda b: b.Neg(x))
    engine = halfstep.build(net.model(y), threads=1)

    assert "Gelu" in [each.op_type for node in file_of(engine).graph.nodes for each in inner_nodes(node)]
    assert halfstep.export(engine, tmp_path / "exported.onnx").opset == 13
