import ast
import shlex
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import halfstep
from halfstep.report.sentences import split_advice
from halfstep.report.terminal import terminal_text
from tests.diagnose.faults import (
    IMAGE,
    all_fp16,
    cancelled_offsets,
    chain,
    codes,
    diff,
    int8,
    noise,
    one_huge_channel,
    quantised,
)
from tests.models import Net

MNIST = Path(__file__).parents[2] / "examples/mnist"


def test_excluding_the_nodes_in_the_advice_repairs_another_tools_model(tmp_path):
    model = chain(edit=one_huge_channel)
    broken = diff(model, quantised(model, noise(32), tmp_path, per_channel=True))
    (finding,) = broken.findings
    assert (finding.code, set(finding.nodes)) == ("mixed-ranges", {"conv3", "act3", "conv4"})
    assert "7 of 8 channels" in finding.message
    name, nodes = split_advice(finding.advice)[1].split("=")
    mended = diff(model, quantised(model, noise(32), tmp_path, per_channel=True, **{name: ast.literal_eval(nodes)}))
    assert mended.outputs.divergence < broken.outputs.divergence / 10
    assert codes(mended) == []


@pytest.mark.parametrize("form", [QuantFormat.QOperator, QuantFormat.QDQ])
@pytest.mark.parametrize("names", [("first", "relu", "second"), ("", "", "")])
def test_another_tools_nodes_are_named_as_in_the_float_model(tmp_path, form, names):
    net = Net()
    sizes = np.logspace(0, -2, 8, dtype=np.float32)
    first, second = net.random.standard_normal((2, 8, 8, 1, 1), np.float32)
    x = net.Conv(net.input("x", ["batch", 8, 6, 6]), first * sizes.reshape(8, 1, 1, 1))
    model = net.model(net.Conv(net.Relu(x), second / sizes.reshape(8, 1, 1)))
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    options = {"quant_format": form, "activation_type": QuantType.QUInt8}
    findings = diff(model, quantised(model, noise(32), tmp_path, **options)).findings
    expected = names if any(names) else ("Conv_0", "Relu_1", "Conv_2")
    assert {name for finding in findings for name in finding.nodes} == set(expected)


def test_one_score_beside_four_coordinates_is_a_mixed_range(tmp_path):
    net = Net()
    x = net.input("x", ["batch", 8, 6, 6])
    boxes, score = (net.Sigmoid(net.Conv(x, net.weight(channels, 8, 1, 1))) for channels in (4, 1))
    model = net.model(net.Concat(net.Mul(boxes, np.float32(224)), score, axis=1, name="join"))
    first = diff(model, quantised(model, noise(32), tmp_path)).findings[0]
    assert (first.code, "join" in first.nodes, "1 of 5 channels" in first.message) == ("mixed-ranges", True, True)


def test_pasting_the_advice_repairs_our_own_engine():
    model = cancelled_offsets(4)
    broken = diff(model, int8(model))
    assert (codes(broken), broken.findings[0].nodes) == (["sensitive-layer"], ("conv4", "conv5"))
    words = shlex.split(split_advice(broken.findings[0].advice)[1])
    assert words == ["--layer-precision", "conv5=fp32"]
    mended = diff(model, int8(model, layer_precision=words[1]))
    assert mended.outputs.divergence < broken.outputs.divergence / 2


def test_weights_under_one_scale(tmp_path):
    net = Net()
    weight = net.random.standard_normal((8, 8, 1, 1)) * np.logspace(0, -4, 8).reshape(8, 1, 1, 1)
    model = net.model(net.Conv(net.input("x", ["batch", 8, 6, 6]), weight.astype(np.float32), name="conv"))
    options = {"extra_options": {"OpTypesToExcludeOutputQuantization": ["Conv"]}}
    first = diff(model, quantised(model, noise(32), tmp_path, **options)).findings[0]
    assert (first.code, first.nodes) == ("mixed-ranges", ("conv",))
    assert "weights" in first.message


def scaled_and_back(factor):
    def edit(weights):
        weights[2] *= factor**0.5
        weights[3] *= factor**0.5
        weights[4] /= factor**0.5
        weights[5] /= factor**0.5

    return chain(depth=7, edit=edit)


def test_overflow_is_traced_to_where_it_began():
    model = scaled_and_back(1e5)
    result = diff(model, halfstep.build(model, precision="fp16", threads=1))
    assert codes(result) == ["overflow", "non-finite"]
    assert result.findings[0].nodes == ("act3", "conv4")
    assert "conv3" in result.findings[1].nodes
    assert result.culprits[0].histogram.high > result.culprits[0].histogram.clip_high == 65504


def test_underflow():
    model = scaled_and_back(1e-7)
    first = diff(model, all_fp16(model)).findings[0]
    assert first.code == "underflow"
    assert set(first.nodes) <= {"conv3", "act3", "conv4"}


def test_a_fault_that_one_sample_in_many_shows_is_found():
    data, model = noise(200, seed=1), chain()
    data["x"][137] *= 1e5
    result = diff(model, halfstep.build(model, precision="fp16", threads=1), data, samples=2, batch=1)
    assert (result.outputs.changed[0].position, result.layer_samples, codes(result)[0]) == (137, 2, "overflow")


def test_other_weights_are_not_called_rounding():
    def edit(weights):
        weights[2][3, 3] += 0.1

    (finding,) = diff(chain(), chain(edit=edit)).findings
    assert (finding.code, finding.nodes) == ("layer-differs", ("conv2", "act2"))


@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16"])
def test_a_healthy_lenet_gets_no_finding(precision):
    digits = np.load(MNIST / "digits.npz")
    name = next(key for key in digits if key != "labels")
    engine = halfstep.build(MNIST / "lenet.onnx", precision=precision, calib={name: digits[name][:200]}, threads=1)
    data = {key: digits[key][200:500] for key in digits}
    assert codes(diff(MNIST / "lenet.onnx", engine, data, batch=1)) == []


def test_a_mild_fault_is_named_if_its_layer_dominates():
    def one_large_channel(weights):
        weights[3][0] *= 6
        weights[4][:, 0] /= 6

    result = diff(model := chain(edit=one_large_channel), int8(model, noise(128), scheme="tensorrt"))
    assert result.outputs.mean_divergence < 8
    assert [(each.code, each.nodes) for each in result.findings] == [("mixed-ranges", ("act3", "conv4"))]
    assert "times the size of a typical one" in result.findings[0].message


def test_a_huge_channel_in_a_residual_stream_is_reported_first_where_it_begins():
    net = Net()
    x, sizes = net.Conv(net.input("x", IMAGE), net.weight(8, 8, 1, 1)), np.float32([100, *[1] * 7])
    for block in range(6):
        first, second = net.random.standard_normal((2, 8, 8, 1, 1), np.float32) / 3
        hidden = net.Relu(net.Conv(x, first / sizes.reshape(1, 8, 1, 1) if block > 1 else first, name=f"in{block}"))
        x = net.Add(x, net.Conv(hidden, second * sizes.reshape(8, 1, 1, 1) if block else second), name=f"add{block}")
    model = net.model(net.Conv(x, np.diag(1 / sizes).reshape(8, 8, 1, 1)))
    first = diff(model, int8(model, scheme="tensorrt")).findings[0]
    assert (first.code, first.nodes) == ("mixed-ranges", ("add1", "in2", "add2"))


def test_clipping_that_the_outputs_do_not_feel_is_not_the_cause():
    def one_unused_channel(weights):
        weights[3][0] *= 300
        weights[4][:, 0] = 0

    model, calib = chain(edit=one_unused_channel), noise(32)
    first = diff(model, int8(model, {"x": calib["x"] * 0.6}, scheme="tensorrt")).findings[0]
    assert (first.code, first.nodes) == ("mixed-ranges", ("act3", "conv4"))


def test_another_tools_int8_model_is_not_said_to_be_built_for_fp32(tmp_path):
    result = halfstep.inspect(quantised(chain(2), noise(8), tmp_path), threads=1)
    assert "keeps the model's own precisions" in " ".join(terminal_text(result).split())


@pytest.mark.parametrize("length", [400, "time"])
def test_quiet_stretches_of_a_signal_are_not_counted_as_channels(length):
    net = Net()
    x = net.input("x", ["batch", 8, length])
    for _ in range(2):
        x = net.Relu(net.Conv(x, net.weight(8, 8, 1)))
    model = net.model(net.LpNormalization(net.Conv(x, net.weight(8, 8, 1)), axis=1))
    data = noise(8, shape=(8, 400))
    data["x"][..., 100:] *= 0.01
    engine = int8(model, data, layer_precision="*=int8")
    evidence = [culprit.evidence for culprit in diff(model, engine, data).culprits]
    assert evidence
    assert not any("400 channels" in each for each in evidence)
