import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import halfstep
from halfstep.engine.introspect import file_of
from tests.models import Net, relative_error, run_onnxruntime

SAMPLES = {"x": np.random.default_rng(0).standard_normal((8, 3, 8, 8), np.float32)}


def network():
    net = Net()
    x = net.input("x", ["batch", 3, 8, 8])
    stem = net.MaxPool(net.Relu(net.Conv(x, net.weight(8, 3, 3, 3), name="stem")), kernel_shape=[2, 2])
    branch = net.Conv(stem, net.weight(8, 8, 3, 3), net.weight(8), pads=[1] * 4, name="branch")
    joined = net.Concat(net.Relu(net.Add(branch, stem)), net.Gelu(branch), axis=1)
    larger = net.ConvTranspose(joined, net.weight(16, 4, 2, 2), strides=[2, 2], name="up")
    pooled = net.ReduceMean(larger, [2, 3], keepdims=0)
    hidden = net.Relu(net.MatMul(pooled, net.weight(4, 6), name="hidden"))
    return net.model(net.Gemm(hidden, net.weight(5, 6), transB=1, name="head", outputs=["y"]))


def build(model=None, **options):
    options = {"precision": "int8", "scheme": "tensorrt", "calib": SAMPLES, "device": "reference"} | options
    return halfstep.build(model or network(), **options)


def check_explicit_rules(model):
    """Returns how many weighted nodes are INT8. It shares no code with the exporter."""
    onnx.checker.check_model(model, full_check=True)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    count = 0
    for node in model.graph.node:
        assert not node.op_type.startswith("QLinear")
        assert not node.op_type.endswith("Integer")
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert (scale.dtype, zero_point.dtype) == (np.float32, np.int8)
            assert (scale > 0).all()
            assert not zero_point.any()
        if node.op_type == "QuantizeLinear":
            assert constants[node.input[0]].dtype == np.float32 if node.input[0] in constants else scale.size == 1
        if node.op_type == "DequantizeLinear":
            quantiser = makers[node.input[0]]
            assert (quantiser.op_type, quantiser.input[1:]) == ("QuantizeLinear", node.input[1:])
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.input[1] in makers:
            source, weight = (makers[name] for name in node.input[:2])
            assert source.op_type == weight.op_type == "DequantizeLinear"
            first = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
            assert [each.i for each in weight.attribute if each.name == "axis"] == [0 if first else 1]
            assert all(constants[name].dtype == np.float32 for name in node.input[2:])
            count += 1
    return count


def test_a_qdq_model_keeps_the_rules_and_the_engines_outputs(tmp_path):
    engine = build(max_shapes={"x": (16, 3, 8, 8)})
    result = halfstep.export(engine, tmp_path / "qdq.onnx")
    model = onnx.load(result.output)
    assert check_explicit_rules(model) == 5
    assert (result.opset, model.ir_version, list(model.metadata_props)) == (17, 8, [])
    assert relative_error(run_onnxruntime(model, SAMPLES)["y"], engine.run(SAMPLES)["y"]) < 0.01
    assert {"--int8", "--maxShapes=x:16x3x8x8"} <= set(shlex.split(result.command))


@pytest.mark.parametrize("calibrator", [None, "entropy", "mse"])
def test_the_cache_gives_the_same_plan_back(tmp_path, calibrator):
    engine = build(calibrator=calibrator)
    result = halfstep.export(engine, tmp_path / "float.onnx", format="cache")
    exported = onnx.load(result.output)
    assert not any("Linear" in node.op_type for node in exported.graph.node)
    plan = file_of(engine).metadata.plan
    again = build(calib=None, calib_cache=result.calib_cache)
    assert file_of(again).metadata.plan == plan
    assert Path(result.calib_cache).read_text().startswith("TRT-8600-EntropyCalibration2\n")
    np.testing.assert_array_equal(again.run(SAMPLES)["y"], engine.run(SAMPLES)["y"])
    from_export = build(exported, calib=None, calib_cache=result.calib_cache)
    assert file_of(from_export).metadata.plan["tensors"] == plan["tensors"]
    assert relative_error(from_export.run(SAMPLES)["y"], engine.run(SAMPLES)["y"]) < 0.01


def test_the_trtexec_line_holds_the_layer_precisions(tmp_path):
    engine = build(layer_precision={"branch": "fp16", "head": "fp32"})
    result = halfstep.export(engine, tmp_path / "a b.onnx", calib_cache=tmp_path / "scales")
    wanted = {"stem": "int8", "branch": "fp16", "up": "int8", "hidden": "int8", "head": "fp32"}
    assert wanted.items() <= result.layer_precisions.items()
    rebuilt = halfstep.trtexec(*shlex.split(result.command)[1:], "--skipInference", "--device=reference").engine
    nodes = file_of(rebuilt).metadata.plan["nodes"]
    assert {name: nodes[name]["precision"] for name in wanted} == wanted
    assert [each.code for each in result.findings] == ["halves-by-flag"]


def test_an_operator_that_needs_a_newer_opset_is_named(tmp_path):
    net = Net()
    model = net.model(net.Mish(net.Conv(net.input("x", [8, 3, 8, 8]), net.weight(2, 3, 1, 1)), name="mish"))
    result = halfstep.export(build(model), tmp_path / "qdq.onnx")
    assert (result.opset, result.findings[0].nodes) == (18, ("mish",))


def test_other_schemes_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(halfstep.ModelError, match="--scheme tensorrt"):
        halfstep.export(build(scheme=None), tmp_path / "out.onnx")
    with pytest.raises(halfstep.ModelError, match="no calibrated INT8 scales"):
        halfstep.export(network(), tmp_path / "out.onnx", format="cache")
    net = Net()
    unsigned = net.QuantizeLinear(net.input("x", [2]), 0.1, np.uint8(3), name="q")
    with pytest.raises(halfstep.ModelError, match="'q' has a zero point"):
        halfstep.export(net.model(net.DequantizeLinear(unsigned, 0.1, np.uint8(3))), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command_prints_its_line_unbroken(halfstep):
    halfstep("build model.onnx -o e --precision int8 --scheme tensorrt --calib calib.npz --device reference")
    lines = halfstep("export e -o out.onnx --format cache").out.splitlines()
    assert shlex.split(next(line for line in lines if "trtexec --onnx" in line))[-1] == "--calib=out.cache"
